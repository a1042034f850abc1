# DeepSeek-R1 on four nodes of eight H200s: two read prompts and two decode. NOT RUN: we have no such cluster.
#
# It needs the claim `models` (ReadOnlyMany or ReadWriteMany) with the checkpoint in its folder deepseek-r1,
# and an RDMA device plugin. Change `rdma/ib` to the resource that yours offers.
#
# The planner finds that it meets its SLO for 256 users:
#   tercet plan predict --model deepseek-r1 --engine vllm --accelerator nvidia-h200 --devices 16 --data-parallel 16 --prefill-devices 16 --input 4000 --output 1000 --concurrency 256
# Its figures across nodes are rough: see docs/deploy/planning.md.
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: deepseek
spec:
  engine: vllm
  models:
    - name: deepseek-r1
      source: pvc://models/deepseek-r1
      maxContext: 65536
  env:
    # Without `tcp`, a pod that lacks RDMA fails instead of falling back to something far slower.
    - {name: UCX_TLS, value: "rc,cuda_copy,cuda_ipc,sm,self"}
  slo: {ttft: 5s, tpot: 50ms}
  drainTimeout: 10m
  prefill:
    accelerator: nvidia-h200
    devices: 8
    nodes: 2
    # Each GPU has its own requests and 16 of the 256 experts. Latent attention has one KV head, so at tensor
    # size 16 every GPU would hold all the KV, and 297 of the requests above would fit instead of 3,856.
    parallelism: &parallelism {tensor: 1, data: 16, expert: true}
    resources: &resources
      requests: {cpu: 32, memory: 512Gi}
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
    accelerator: nvidia-h200
    devices: 8
    nodes: 2
    parallelism: *parallelism
    vllm:
      args: [--max-num-seqs=128] # For each GPU.
    resources: *resources
    podTemplate:
      spec:
        containers:
          - name: decode
            securityContext: *pinning
