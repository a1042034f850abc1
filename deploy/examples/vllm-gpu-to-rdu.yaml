# H200 prefill with SN40L decode, both on vLLM, and tools on Xeons. NOT RUN: we lack the hardware and images.
#
# The settings are those that https://github.com/andychensn/rdu-hdi reports for this pair under NVIDIA Dynamo,
# outside Kubernetes. It builds both images on vLLM 0.16.0: the GPU's with a patched NixlConnector, and the
# RDU's with a plugin that we did not find in public. The image names here stand for your builds of them.
# The RDU's also needs the vendor's compiled model and its runtime's variables, and there, the node's network.
#
# The planner, from the vendor's figures, finds room for this batch of 2 at the full context, and predicts
# the speed of the pair:
#   tercet plan predict --model minimax-m2.7 --engine vllm --accelerator sambanova-sn40l --devices 16 --prefill-accelerator nvidia-h200 --prefill-devices 4 --input 195000 --output 1000 --concurrency 2
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: gpu-to-rdu
spec:
  engine: vllm
  models:
    - name: minimax-m2.7
      source: MiniMaxAI/MiniMax-M2.7
      maxContext: 196608
  modelCache: {claimName: models}
  vllm:
    # The two have different attention back ends, which Tercet and then vLLM would refuse.
    checkPair: false
    transfer:
      kv_connector_extra_config: {enforce_handshake_compat: false}
    # As reported. This runs Python code from the model's repository, so read it and pin `revision` first.
    # args: [--trust-remote-code]
  prefill:
    accelerator: nvidia-h200
    devices: 4
    image: example.com/vllm-gpu:v0.16.0
    resources:
      limits: {rdma/roce: 1}
    vllm:
      blockSize: 64
      args: [--max-num-batched-tokens=4096]
  decode:
    accelerator: sambanova-sn40l
    devices: 16
    image: example.com/vllm-rdu:v0.16.0
    resources:
      limits: {rdma/roce: 1}
    vllm:
      blockSize: 256
      args:
        # The compiled model spans the RDUs and brings its own weights, so vLLM sees one device and loads none.
        - --tensor-parallel-size=1
        - --load-format=dummy
        - --max-num-seqs=2
        - --no-enable-prefix-caching
      transfer:
        kv_buffer_device: rdu
        kv_connector_extra_config: {rdu_mode: real, rdu_ddr_cache_budget_gb: 30}
  tools:
    accelerator: intel-xeon-6
    builtin: [python]
