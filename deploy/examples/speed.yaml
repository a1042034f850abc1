# For agents that edit code: drafts by prompt lookup, and no more streams on a worker than keep 40 ms a token.
# Requests beyond that wait, which makes the operator add decode workers.
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: speed
spec:
  models:
    - name: smol
      source: HuggingFaceTB/SmolLM2-135M-Instruct
  profile: speed
  slo: {ttft: 2s, tpot: 40ms}
  decode:
    threads: 2
    autoscale: {min: 1, max: 4}
