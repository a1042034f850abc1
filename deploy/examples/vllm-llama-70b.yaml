# Llama 3.1 70B on H100s, with KV moving over RDMA. NOT RUN: we have no such cluster.
#
# It needs the Secret `hub` with a token that may read the model, the claim `models` (ReadWriteMany, 200Gi),
# and an RDMA device plugin. Change `rdma/ib` to the resource that yours offers.
#
# The planner finds that it meets its SLO for 64 users:
#   tercet plan predict --model llama-3.1-70b --engine vllm --accelerator nvidia-h100 --devices 8 --prefill-devices 4 --prefill-replicas 2 --input 4000 --output 500 --concurrency 64
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: llama-70b
spec:
  engine: vllm
  models:
    - name: llama-3.1-70b
      source: meta-llama/Llama-3.1-70B-Instruct
      maxContext: 32768
  modelCache: {claimName: models}
  env:
    - name: HF_TOKEN
      valueFrom: {secretKeyRef: {name: hub, key: token}}
    # Without `tcp`, a pod that lacks RDMA fails instead of falling back to something far slower.
    - {name: UCX_TLS, value: "rc,cuda_copy,cuda_ipc,sm,self"}
  slo: {ttft: 2s, tpot: 30ms}
  drainTimeout: 5m
  vllm:
    blockSize: 128
    args: [--gpu-memory-utilization=0.9]
  # The weights take 141 GB, so two H100s would leave next to no room for KV.
  prefill:
    accelerator: nvidia-h100
    devices: 4
    replicas: 2
    vllm:
      args: [--max-num-batched-tokens=16384]
    resources: &resources
      requests: {cpu: 16, memory: 128Gi}
      limits: {rdma/ib: 1}
    # RDMA pins memory. IPC_LOCK needs a namespace at the `privileged` Pod Security level, and only root
    # keeps the capability. If the nodes' container runtime lifts the memlock limit, remove both podTemplates.
    podTemplate:
      spec:
        containers:
          - name: prefill
            securityContext: &pinning
              runAsNonRoot: false
              runAsUser: 0
              capabilities: {add: [IPC_LOCK]}
  decode:
    accelerator: nvidia-h100
    devices: 8
    replicas: 1
    resources: *resources
    podTemplate:
      spec:
        containers:
          - name: decode
            securityContext: *pinning
