# GPUs read prompts, RDUs write tokens, and Xeons run the tools and the gateway. Not run on this hardware.
# docs/deploy/hardware.md says where the two images come from, and how to correct the RDU's resource name.
# With none of it at hand: tercet up --cpu deploy/examples/gpu-prefill-rdu-decode.yaml
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: mixed
spec:
  models:
    - name: smol # Small enough for --cpu. Put your own here.
      source: HuggingFaceTB/SmolLM2-135M-Instruct
  slo: {ttft: 1s, tpot: 5ms}
  prefill:
    accelerator: nvidia-h100
    image: example.com/tercet:0.1.0-cuda # The target `cuda` of deploy/Dockerfile.
  decode:
    accelerator: sambanova-sn40l
    devices: 16
    image: example.com/rdu-worker:1 # The vendor's.
  tools:
    accelerator: intel-xeon-6
    builtin: [python]
  gateway:
    podTemplate:
      spec:
        nodeSelector: # That of the class intel-xeon-6.
          feature.node.kubernetes.io/cpu-cpuid.AMXFP16: "true"
