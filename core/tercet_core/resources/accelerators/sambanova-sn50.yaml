apiVersion: tercet.dev/v1alpha1
kind: AcceleratorClass
metadata:
  name: sambanova-sn50
spec:
  scheduling:
    # SambaNova publishes the label, but not the resource's name. This one is assumed.
    resourceName: sambanova.ai/rdu
    nodeSelector:
      sambanova.ai/rdu.product: SN50
    tolerations:
      - {key: sambanova.ai/rdu, operator: Exists, effect: NoSchedule}
    backend: rdu
    needsVendorImage: true
  capabilities:
    product: SN50
    memory:
      - {name: sram, size: 432M}
      - {name: hbm, size: 64G, gigabytesPerSecond: 1800}
      - {name: ddr, size: 512G}
    teraflops: {bf16: 1600, fp8: 3200}
    dataflow: true
    sources:
      - reference: awesomeagents.ai/hardware/sambanova-sn50, and third-party notes on sambanova.ai/rdu
        basis: secondary
        figures: [memory, teraflops, dataflow]
        note: They differ on the most DDR, 512 GB or 2 TB
