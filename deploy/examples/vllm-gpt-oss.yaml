# gpt-oss-120b on one node of eight H100s. NOT RUN: we have no such node.
#
# It needs the claim `models` (100Gi). The weights take 65 GB, since the experts are in MXFP4. Each replica
# reads its own prompts, so no KV moves between pods, and the pool needs no RDMA.
#
# The planner finds that it meets its SLO for 64 users:
#   tercet plan predict --model gpt-oss-120b --engine vllm --accelerator nvidia-h100 --devices 4 --replicas 2 --input 8000 --output 1000 --concurrency 64
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: gpt-oss
spec:
  engine: vllm
  models:
    - name: gpt-oss-120b
      source: openai/gpt-oss-120b
      maxContext: 131072
  modelCache: {claimName: models}
  slo: {ttft: 2s, tpot: 20ms}
  drainTimeout: 5m
  prefill:
    replicas: 0
  decode:
    accelerator: nvidia-h100
    devices: 4
    replicas: 2
    resources:
      requests: {cpu: 16, memory: 128Gi}
