# Teaches Argo CD when an InferencePool is healthy. Merge it into Argo CD's settings:
#   kubectl -n argocd patch configmap argocd-cm --type merge --patch-file deploy/argocd/health.yaml
data:
  resource.customizations.health.tercet.dev_InferencePool: |
    local passing = {FetchingModels = true, PodsNotReady = true, RollingOut = true}
    for _, condition in ipairs((obj.status or {}).conditions or {}) do
      if condition.type == "Ready" and condition.observedGeneration == obj.metadata.generation then
        local status = "Degraded"
        if passing[condition.reason] or condition.reason == "Degraded" then
          status = "Progressing"
        elseif condition.status == "True" then
          status = "Healthy"
        end
        return {status = status, message = condition.reason .. ": " .. (condition.message or "")}
      end
    end
    return {status = "Progressing", message = "waiting for the operator to read this spec"}
