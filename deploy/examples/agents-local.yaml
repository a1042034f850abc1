# All three pools on a laptop, with a model that is trained to call tools:
#   tercet up deploy/examples/agents-local.yaml
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: agents-local
spec:
  models:
    - name: smol
      source: HuggingFaceTB/SmolLM2-1.7B-Instruct
      # Half the memory of 16 bits, and half the bytes to read for each token.
      weights: int8
      maxContext: 4096
  prefill:
    kvCache:
      hot: {size: 1Gi}
  decode:
    kvCache:
      hot: {size: 1536Mi}
  tools:
    builtin: [python]
