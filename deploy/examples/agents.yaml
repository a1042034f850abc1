# For agents that come back with long contexts, beside an overnight job. On a cluster it needs a
# PersistentVolumeClaim named `kv` of 25Gi, and an entry `overnight` in the Secret `agents-api-keys`.
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: agents
spec:
  models:
    - name: small
      source: HuggingFaceTB/SmolLM2-135M-Instruct
    - name: medium
      source: HuggingFaceTB/SmolLM2-360M-Instruct
  prefill:
    # Room for either model, but not both. The other waits on disk.
    weightMemory: 768Mi
    kvCache:
      hot: {size: 768Mi}
      warm: {size: 512Mi}
  decode:
    kvCache:
      hot: {size: 1Gi}
      warm: {size: 2Gi}
      # Conversations outlive the pod. Prefill fetches them from here.
      cold: {size: 20Gi, claimName: kv}
  gateway:
    tenants:
      # Its requests use what the others leave.
      - {name: overnight, serviceTier: flex}
