# A device with no memory but SRAM, for the planner:
#   tercet plan search --classes deploy/classes/sram-only.yaml --model llama-3.1-70b --weights fp8 --rate 5
apiVersion: tercet.dev/v1alpha1
kind: AcceleratorClass
metadata:
  name: groq-lp30
spec:
  scheduling:
    needsVendorImage: true
  capabilities:
    product: Groq 3 LPU
    memory:
      - {name: sram, size: 500M, gigabytesPerSecond: 150000}
    teraflops: {fp8: 1230}
    devicesPerNode: 256
    dataflow: true
    sources:
      - reference: Reports from GTC 2026 at tomshardware.com and elsewhere
        basis: secondary
        figures: [memory, teraflops, devicesPerNode, dataflow]
