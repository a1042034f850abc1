# Generated from crds/ by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
  name: acceleratorclasses.tercet.dev
spec:
  group: tercet.dev
  scope: Cluster
  names:
    kind: AcceleratorClass
    plural: acceleratorclasses
    singular: acceleratorclass
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Resource
      type: string
      jsonPath: .spec.scheduling.resourceName
    - name: Backend
      type: string
      jsonPath: .spec.scheduling.backend
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A kind of hardware that workers can run on. It overrides a built-in class of the same name.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The hardware.
            properties:
              scheduling:
                description: How to schedule workers onto this hardware.
                properties:
                  resourceName:
                    description: The extended resource for one device, such as `nvidia.com/gpu`.
                    maxLength: 317
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    type: string
                  deviceClassName:
                    description: A DeviceClass to claim devices of, such as `gpu.nvidia.com`, in place of `resourceName`.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  deviceSelectors:
                    description: CEL expressions that each claimed device must satisfy, beside its DeviceClass's own.
                    items:
                      maxLength: 10240
                      minLength: 1
                      type: string
                    maxItems: 32
                    type: array
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: Labels that a node must have.
                    type: object
                  tolerations:
                    description: Taints that the workers tolerate.
                    items:
                      description: A toleration of a node's taint.
                      properties:
                        key:
                          description: 'The taint''s key. Unset, with `Exists`: every taint.'
                          type: string
                        operator:
                          description: 'Whether the taint''s value must equal `value`. Unset: it must.'
                          enum:
                          - Equal
                          - Exists
                          type: string
                        value:
                          description: The taint's value.
                          type: string
                        effect:
                          description: 'The taint''s effect. Unset: any.'
                          enum:
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                        tolerationSeconds:
                          description: How long a pod may stay on a node after it gets a `NoExecute` taint.
                          type: integer
                      type: object
                    type: array
                  backend:
                    default: fused
                    description: The back end that runs the model on this hardware. The workers' image must have it.
                    maxLength: 63
                    pattern: ^[a-z][-a-z0-9_]*$
                    type: string
                  images:
                    description: The workers' image for each engine.
                    properties:
                      tercet:
                        description: 'For `engine: tercet`. Unset: the operator''s image.'
                        maxLength: 512
                        pattern: ^[!-~]+$
                        type: string
                      vllm:
                        description: 'For `engine: vllm`.'
                        maxLength: 512
                        pattern: ^[!-~]+$
                        type: string
                    type: object
                  needsVendorImage:
                    default: false
                    description: Whether it needs the vendor's image. If `images` has none, each role must name its own.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: give resourceName or deviceClassName, not both
                  rule: '!has(self.resourceName) || !has(self.deviceClassName)'
                - message: deviceSelectors need deviceClassName
                  rule: has(self.deviceClassName) || !has(self.deviceSelectors) || size(self.deviceSelectors) == 0
              capabilities:
                description: What one device can do. It has no effect on pods.
                properties:
                  product:
                    description: The device that the figures are for.
                    maxLength: 512
                    pattern: ^[^\x00-\x1f]+$
                    type: string
                  memory:
                    description: The device's tiers of memory, fastest first.
                    items:
                      description: One kind of memory on a device.
                      properties:
                        name:
                          description: Such as `sram`, `hbm` or `ddr`.
                          maxLength: 63
                          pattern: ^[a-z][-a-z0-9]*$
                          type: string
                        size:
                          description: Bytes per device.
                          maxLength: 32
                          minimum: 1
                          pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                          x-kubernetes-int-or-string: true
                        gigabytesPerSecond:
                          description: Peak bandwidth per device.
                          maximum: 1000000000
                          minimum: 0.001
                          type: number
                      required:
                      - name
                      type: object
                    maxItems: 8
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  teraflops:
                    description: Dense peak compute for each number format.
                    properties:
                      bf16:
                        description: With 16-bit floats.
                        maximum: 1000000000
                        minimum: 0.001
                        type: number
                      fp8:
                        description: With 8-bit floats.
                        maximum: 1000000000
                        minimum: 0.001
                        type: number
                      int8:
                        description: With 8-bit integers.
                        maximum: 1000000000
                        minimum: 0.001
                        type: number
                      fp4:
                        description: With 4-bit floats.
                        maximum: 1000000000
                        minimum: 0.001
                        type: number
                    type: object
                  links:
                    description: Gigabytes per second per device, in one direction.
                    properties:
                      peer:
                        description: To the node's other devices.
                        maximum: 1000000000
                        minimum: 0.001
                        type: number
                      host:
                        description: To the host's memory.
                        maximum: 1000000000
                        minimum: 0.001
                        type: number
                      network:
                        description: To other nodes.
                        maximum: 1000000000
                        minimum: 0.001
                        type: number
                    type: object
                  devicesPerNode:
                    description: How many devices `links.peer` connects.
                    maximum: 1000000
                    minimum: 1
                    type: integer
                  dataflow:
                    description: Whether a step runs as one fused program, with no kernels to launch.
                    type: boolean
                  watts:
                    description: The rated power of one device.
                    maximum: 1000000000
                    minimum: 0.001
                    type: number
                  dollarsPerHour:
                    description: What one device costs you.
                    maximum: 1000000000
                    minimum: 0.001
                    type: number
                  sources:
                    description: Where the figures come from.
                    items:
                      description: A publication that some of a device's figures come from.
                      properties:
                        reference:
                          description: Where the figures are published.
                          maxLength: 512
                          pattern: ^[^\x00-\x1f]+$
                          type: string
                        basis:
                          default: maker
                          description: Whether the figures are the maker's, a third party's, or derived from published ones.
                          enum:
                          - maker
                          - secondary
                          - derived
                          type: string
                        figures:
                          description: The fields that it gives, such as `watts`, `teraflops` or `memory.hbm.size`.
                          items:
                            maxLength: 128
                            pattern: ^[a-z][-A-Za-z0-9.]*$
                            type: string
                          maxItems: 64
                          minItems: 1
                          type: array
                        note:
                          description: The derivation, or a caveat.
                          maxLength: 512
                          pattern: ^[^\x00-\x1f]+$
                          type: string
                      required:
                      - reference
                      - figures
                      type: object
                    maxItems: 32
                    type: array
                type: object
            type: object
        required:
        - metadata
        type: object
