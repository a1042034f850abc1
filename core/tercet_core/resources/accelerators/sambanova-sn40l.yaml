apiVersion: tercet.dev/v1alpha1
kind: AcceleratorClass
metadata:
  name: sambanova-sn40l
spec:
  scheduling:
    # SambaNova publishes the label, but not the resource's name. This one is assumed.
    resourceName: sambanova.ai/rdu
    nodeSelector:
      sambanova.ai/rdu.product: SN40
    tolerations:
      - {key: sambanova.ai/rdu, operator: Exists, effect: NoSchedule}
    backend: rdu
    needsVendorImage: true
  capabilities:
    product: SN40L
    memory:
      - {name: sram, size: 520Mi}
      - {name: hbm, size: 64Gi, gigabytesPerSecond: 1800}
      - {name: ddr, size: 768Gi, gigabytesPerSecond: 200}
    teraflops: {bf16: 638}
    devicesPerNode: 16
    dataflow: true
    sources:
      - reference: SambaNova's paper on the SN40L, arXiv 2405.07518
        figures: [memory, teraflops, dataflow]
      - reference: docs.sambanova.ai, the SambaRack overview
        figures: [devicesPerNode]
      - reference: docs.sambanova.ai, "Node feature discovery"
        basis: derived
        figures: [memory.ddr.size]
        note: A node's 12 TB over 16 RDUs. Nodes with 4 TB exist too, and the paper allows 1.5 TiB for each RDU
