# Generated from crds/ by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
  name: inferencepools.tercet.dev
spec:
  group: tercet.dev
  scope: Namespaced
  names:
    kind: InferencePool
    plural: inferencepools
    singular: inferencepool
    shortNames:
    - tpool
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Prefill
      type: string
      jsonPath: .status.prefill.summary
    - name: Decode
      type: string
      jsonPath: .status.decode.summary
    - name: Tools
      type: string
      jsonPath: .status.tools.summary
    - name: Gateway
      type: string
      jsonPath: .status.gateway.summary
    - name: Endpoint
      type: string
      jsonPath: .status.endpoint
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: Serves language models from prefill, decode and tool workers behind an OpenAI-compatible gateway.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to serve, and on what.
            properties:
              models:
                description: 'The models to serve. Every worker can run all of them. With `engine: vllm`, exactly one.'
                items:
                  description: A model to serve.
                  properties:
                    name:
                      description: What clients send as `model`.
                      maxLength: 253
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9._:/@+]*$
                      type: string
                    source:
                      description: A hub id, a folder, `pvc://claim/path`, `s3://bucket/path` or `oci://registry/name:tag`.
                      maxLength: 1024
                      pattern: ^([/.~][^\x00-\x1f]*|[^:\x00-\x1f]+(:[^/\x00-\x1f][^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/\.{0,2}[^./\x00-\x1f][^/\x00-\x1f]*)*/?|s3://[A-Za-z0-9][-A-Za-z0-9._]*[A-Za-z0-9](/\.{0,2}[^./\x00-\x1f][^/\x00-\x1f]*)*/?|oci://(([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+|localhost)(:[0-9]+)?|([a-z0-9]([-a-z0-9]*[a-z0-9])?|\[[0-9a-f:]+\]):[0-9]+)(/[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*)+(:[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@sha256:[0-9a-f]{64})?)$
                      type: string
                    revision:
                      description: 'The hub''s branch, tag or commit. Unset: `main`. For a URL, a digest, or a label that pins it anew.'
                      maxLength: 253
                      pattern: ^[!-~]+$
                      type: string
                    task:
                      description: '`embed` serves `/v1/embeddings`, and needs `engine: vllm`. Unset: as the checkpoint says.'
                      enum:
                      - generate
                      - embed
                      type: string
                    weights:
                      default: auto
                      description: The weights' number format. `auto` is 16 bits. `int8` needs `fused`, `fp8` vLLM.
                      enum:
                      - auto
                      - bf16
                      - int8
                      - fp8
                      type: string
                    maxContext:
                      description: 'The most tokens in a prompt and its answer together. Unset: the model''s own limit.'
                      maximum: 2147483647
                      minimum: 2
                      type: integer
                    chatTemplate:
                      description: Jinja source that replaces the model's own chat template.
                      maxLength: 65536
                      minLength: 1
                      type: string
                    adapters:
                      description: 'LoRA adapters of this model, which need `engine: vllm`. Clients send an adapter''s name as `model`.'
                      items:
                        description: A LoRA adapter, as PEFT saves it.
                        properties:
                          name:
                            description: What clients send as `model`.
                            maxLength: 253
                            pattern: ^[A-Za-z0-9][-A-Za-z0-9._:/@+]*$
                            type: string
                          source:
                            description: A hub id, a folder, `pvc://claim/path`, `s3://bucket/path` or `oci://registry/name:tag`.
                            maxLength: 1024
                            pattern: ^([/.~][^\x00-\x1f]*|[^:\x00-\x1f]+(:[^/\x00-\x1f][^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/\.{0,2}[^./\x00-\x1f][^/\x00-\x1f]*)*/?|s3://[A-Za-z0-9][-A-Za-z0-9._]*[A-Za-z0-9](/\.{0,2}[^./\x00-\x1f][^/\x00-\x1f]*)*/?|oci://(([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+|localhost)(:[0-9]+)?|([a-z0-9]([-a-z0-9]*[a-z0-9])?|\[[0-9a-f:]+\]):[0-9]+)(/[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*)+(:[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@sha256:[0-9a-f]{64})?)$
                            type: string
                          revision:
                            description: 'The hub''s branch, tag or commit. Unset: `main`. For a URL, a digest, or a label that pins it anew.'
                            maxLength: 253
                            pattern: ^[!-~]+$
                            type: string
                        required:
                        - name
                        - source
                        type: object
                        x-kubernetes-validations:
                        - message: a folder has no revisions; remove revision, or give a hub id as source
                          rule: '!has(self.revision) || !self.source.matches(''^[/.~]'')'
                      maxItems: 32
                      type: array
                      x-kubernetes-list-map-keys:
                      - name
                      x-kubernetes-list-type: map
                  required:
                  - name
                  - source
                  type: object
                  x-kubernetes-validations:
                  - message: a folder has no revisions; remove revision, or give a hub id as source
                    rule: '!has(self.revision) || !self.source.matches(''^[/.~]'')'
                maxItems: 32
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              engine:
                default: tercet
                description: The engine that runs the models.
                enum:
                - tercet
                - vllm
                type: string
              vllm:
                description: 'With `engine: vllm`, settings for the servers of both roles.'
                properties:
                  args:
                    description: Extra arguments for `vllm serve`, one per item. A role's follow the pool's and override them.
                    items:
                      maxLength: 16384
                      pattern: ^[^\x00]*$
                      type: string
                    maxItems: 256
                    type: array
                  blockSize:
                    description: 'Tokens in a KV block. Decode''s must be a multiple of prefill''s. Unset: the pool''s, or else vLLM''s.'
                    maximum: 65536
                    minimum: 1
                    type: integer
                  transfer:
                    description: Keys of vLLM's `--kv-transfer-config`. A role's override the pool's, which override Tercet's.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  image:
                    description: 'vLLM''s image, for worker roles that name no other. Unset: the AcceleratorClass''s.'
                    maxLength: 512
                    pattern: ^[!-~]+$
                    type: string
                  checkPair:
                    default: true
                    description: Whether to refuse prefill and decode settings between which vLLM cannot transfer KV.
                    type: boolean
                  metricsNamespaces:
                    description: 'Namespaces whose pods may reach vLLM''s metrics port. Unset: `monitoring`.'
                    items:
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    maxItems: 32
                    type: array
                type: object
              kvTransfer:
                description: The handoff from prefill to decode.
                properties:
                  format:
                    default: auto
                    description: KV's format in transit. `auto` is the sender's; `int8` halves the bytes and loses some accuracy.
                    enum:
                    - auto
                    - int8
                    type: string
                type: object
              image:
                description: 'The image for roles that name no other. Unset: `status.image`, at first the operator''s.'
                maxLength: 512
                pattern: ^[!-~]+$
                type: string
              profile:
                default: throughput
                description: '`throughput` fills the batch. `speed` caps it to keep `slo.tpot`, and speculates by prompt lookup.'
                enum:
                - throughput
                - speed
                type: string
              slo:
                description: The latency that requests should get. Autoscaling aims for it, and dashboards and alerts show it.
                properties:
                  ttft:
                    default: 2s
                    description: Time to first token.
                    maxLength: 32
                    pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                    type: string
                  tpot:
                    default: 100ms
                    description: Time per output token after the first.
                    maxLength: 32
                    pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                    type: string
                type: object
              drainTimeout:
                default: 2m
                description: How long a stopping pod may finish its requests. A worker then hands the rest to another.
                maxLength: 32
                pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                type: string
              networkPolicy:
                description: Who may connect to the pool's pods.
                properties:
                  enabled:
                    default: true
                    description: Whether to create NetworkPolicies that let only the pool's own pods reach its workers.
                    type: boolean
                type: object
              mutualTls:
                description: Encryption between the pool's pods. `tercet up` ignores it, since its workers listen on loopback.
                properties:
                  enabled:
                    default: true
                    description: Whether pods encrypt traffic and require certificates. A vendor's worker without TLS needs false.
                    type: boolean
                  secretName:
                    description: 'Your Secret with `ca.crt`, `tls.crt` and `tls.key`. Unset: the operator issues and renews them.'
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: secretName has no use with enabled false; remove one of them
                  rule: '!has(self.secretName) || self.enabled'
              modelCache:
                description: 'Where pods keep model files. Unset: each pod downloads its own. `tercet up` uses your own cache.'
                properties:
                  claimName:
                    description: A PersistentVolumeClaim in the pool's namespace, mounted as `HF_HOME`.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - claimName
                type: object
              env:
                description: Environment variables for every role.
                items:
                  description: An environment variable.
                  properties:
                    name:
                      description: The variable's name. `TERCET_SETTINGS` and `HF_HOME` are reserved.
                      maxLength: 253
                      pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                      type: string
                    value:
                      description: Its value. `$(NAME)` stands for an earlier variable, and `$$` for `$`.
                      maxLength: 32768
                      pattern: ^[^\x00]*$
                      type: string
                    valueFrom:
                      description: Where the value comes from. `tercet up` takes such a variable from your own environment.
                      properties:
                        secretKeyRef:
                          description: An entry of a Secret.
                          properties:
                            name:
                              description: The object's name, in the pool's namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                            key:
                              description: The entry to read.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            optional:
                              description: Start even if the object or the entry is missing.
                              type: boolean
                          required:
                          - name
                          - key
                          type: object
                        configMapKeyRef:
                          description: An entry of a ConfigMap.
                          properties:
                            name:
                              description: The object's name, in the pool's namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                            key:
                              description: The entry to read.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            optional:
                              description: Start even if the object or the entry is missing.
                              type: boolean
                          required:
                          - name
                          - key
                          type: object
                        fieldRef:
                          description: A field of the pod.
                          properties:
                            fieldPath:
                              description: The field, such as `status.podIP`.
                              type: string
                            apiVersion:
                              description: The version that `fieldPath` is written for.
                              type: string
                          required:
                          - fieldPath
                          type: object
                        resourceFieldRef:
                          description: A request or limit of the container.
                          properties:
                            resource:
                              description: The request or limit, such as `limits.cpu`.
                              type: string
                            containerName:
                              description: The container whose resource is read.
                              type: string
                            divisor:
                              description: The unit to give the value in.
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                          required:
                          - resource
                          type: object
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of secretKeyRef, configMapKeyRef, fieldRef, resourceFieldRef
                        rule: '(has(self.secretKeyRef) ? 1 : 0) + (has(self.configMapKeyRef) ? 1 : 0) + (has(self.fieldRef) ? 1 : 0) + (has(self.resourceFieldRef) ? 1 : 0) == 1'
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set value or valueFrom, not both
                    rule: '!has(self.value) || !has(self.valueFrom)'
                  - message: Tercet sets TERCET_SETTINGS and HF_HOME itself; remove this variable
                    rule: '!(self.name in [''TERCET_SETTINGS'', ''HF_HOME''])'
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              podTemplate:
                description: A pod template for every role, under the role's own. It calls each role's container `main`.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              prefill:
                description: The workers that read prompts.
                properties:
                  replicas:
                    description: 'How many replicas to run. With 0, decode reads prompts itself. Unset: as for decode.'
                    maximum: 10000
                    minimum: 0
                    type: integer
                  image:
                    description: 'The container image. Unset: for prefill and decode, their class''s if it names one; else the pool''s.'
                    maxLength: 512
                    pattern: ^[!-~]+$
                    type: string
                  resources:
                    description: The container's requests and limits. Without memory, the operator computes a request.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: What the scheduler reserves, by resource name.
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: The most that the container may use, by resource name.
                        type: object
                    type: object
                  podTemplate:
                    description: Any part of a pod template (`metadata`, `spec`), merged over the operator's and the pool's.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  accelerator:
                    default: cpu
                    description: The AcceleratorClass to run on.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  devices:
                    default: 1
                    description: Devices of the class in each pod. 1 on `torch-cuda`.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  nodes:
                    default: 1
                    description: 'Pods in each replica. More than 1 needs `engine: vllm`.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  parallelism:
                    description: 'How vLLM divides the model in a replica. Unset: by tensor parallelism, over `devices` x `nodes`.'
                    properties:
                      tensor:
                        description: 'Devices that split each layer. Unset: `devices` x `nodes`, divided by the other two sizes.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: Stages that each hold a run of layers. Not in a pool that hands KV over with NIXL's defaults.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      data:
                        default: 1
                        description: Copies of the attention layers, each with its own requests and KV.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      expert:
                        default: false
                        description: Whether each device holds some experts whole, instead of a slice of every expert.
                        type: boolean
                    type: object
                  topology:
                    description: 'With `nodes` above 1, where a replica''s pods run relative to each other. Unset: anywhere.'
                    properties:
                      pack:
                        description: All pods of a replica run on nodes with the same value of this label, such as one rack.
                        maxLength: 317
                        pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                        type: string
                      spread:
                        description: No two pods of a replica run on nodes with the same value of this label, such as one host.
                        maxLength: 317
                        pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - message: pack and spread need different labels
                      rule: '!has(self.pack) || !has(self.spread) || self.pack != self.spread'
                  threads:
                    description: 'Compute threads per worker. Unset: the CPUs that it may use.'
                    maximum: 1024
                    minimum: 1
                    type: integer
                  kvCache:
                    description: Where each worker keeps attention keys and values.
                    properties:
                      hot:
                        description: The back end's memory, which running requests and cached prefixes use.
                        properties:
                          size:
                            description: 'Bytes per worker, shared equally by the models. Unset: room for at least two full contexts.'
                            maxLength: 32
                            minimum: 1
                            pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                            x-kubernetes-int-or-string: true
                        type: object
                      warm:
                        description: 'Host memory for pages evicted from the hot tier. With vLLM, only on GPUs. Unset: none.'
                        properties:
                          size:
                            description: Bytes of host memory per worker.
                            maxLength: 32
                            minimum: 1
                            pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                            x-kubernetes-int-or-string: true
                        required:
                        - size
                        type: object
                      cold:
                        description: 'Disk for pages evicted from memory. They survive a restart. Not with vLLM. Unset: none.'
                        properties:
                          size:
                            description: The most bytes on disk. Workers that share a folder or a claim share this limit.
                            maxLength: 32
                            minimum: 1
                            pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                            x-kubernetes-int-or-string: true
                          claimName:
                            description: 'A PersistentVolumeClaim, so that pages outlive the pod. Unset: an emptyDir. `tercet up` ignores it.'
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - size
                        type: object
                      format:
                        default: auto
                        description: The number format of keys and values. `auto` is 16 bits. `fused` has only `bf16`.
                        enum:
                        - auto
                        - bf16
                        - f16
                        - f32
                        type: string
                    type: object
                  weightMemory:
                    description: 'Bytes of weights that each worker keeps in memory. Other models wait on disk. Unset: all stay.'
                    maxLength: 32
                    minimum: 1
                    pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                    x-kubernetes-int-or-string: true
                  autoscale:
                    description: Let the operator choose the number of replicas, to meet `slo`.
                    properties:
                      min:
                        default: 1
                        description: The fewest replicas. With 0, idle prefill or decode stops, and a request wakes it. Tools need 1.
                        maximum: 10000
                        minimum: 0
                        type: integer
                      max:
                        description: The most replicas.
                        maximum: 10000
                        minimum: 1
                        type: integer
                      scaleDownAfter:
                        default: 5m
                        description: How long the load must fit fewer replicas before any is removed.
                        maxLength: 32
                        pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                        type: string
                    required:
                    - max
                    type: object
                    x-kubernetes-validations:
                    - message: min must not be more than max
                      rule: self.min <= self.max
                  surge:
                    description: 'Whether a new replica starts before an old one stops. Unset: if they share no device, port or claim.'
                    type: boolean
                  vllm:
                    description: 'With `engine: vllm`, settings that add to or override the pool''s `vllm`.'
                    properties:
                      args:
                        description: Extra arguments for `vllm serve`, one per item. A role's follow the pool's and override them.
                        items:
                          maxLength: 16384
                          pattern: ^[^\x00]*$
                          type: string
                        maxItems: 256
                        type: array
                      blockSize:
                        description: 'Tokens in a KV block. Decode''s must be a multiple of prefill''s. Unset: the pool''s, or else vLLM''s.'
                        maximum: 65536
                        minimum: 1
                        type: integer
                      transfer:
                        description: Keys of vLLM's `--kv-transfer-config`. A role's override the pool's, which override Tercet's.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
                x-kubernetes-validations:
                - message: give replicas or autoscale, not both
                  rule: '!has(self.replicas) || !has(self.autoscale)'
                - message: parallelism's tensor x pipeline x data must equal devices x nodes
                  rule: '!has(self.parallelism) || self.?parallelism.?tensor.orValue(self.?devices.orValue(1) * self.?nodes.orValue(1) / (self.?parallelism.?pipeline.orValue(1) * self.?parallelism.?data.orValue(1))) * self.parallelism.pipeline * self.parallelism.data == self.devices * self.nodes'
                - message: topology places the pods of one replica, so it needs nodes above 1; to place pods that are replicas by themselves, use podTemplate
                  rule: '!has(self.topology) || self.nodes > 1'
              decode:
                description: The workers that write tokens.
                properties:
                  replicas:
                    description: 'How many replicas to run. Unset: 1 at first, and you may scale the role yourself.'
                    maximum: 10000
                    minimum: 1
                    type: integer
                  image:
                    description: 'The container image. Unset: for prefill and decode, their class''s if it names one; else the pool''s.'
                    maxLength: 512
                    pattern: ^[!-~]+$
                    type: string
                  resources:
                    description: The container's requests and limits. Without memory, the operator computes a request.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: What the scheduler reserves, by resource name.
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: The most that the container may use, by resource name.
                        type: object
                    type: object
                  podTemplate:
                    description: Any part of a pod template (`metadata`, `spec`), merged over the operator's and the pool's.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  accelerator:
                    default: cpu
                    description: The AcceleratorClass to run on.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  devices:
                    default: 1
                    description: Devices of the class in each pod. 1 on `torch-cuda`.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  nodes:
                    default: 1
                    description: 'Pods in each replica. More than 1 needs `engine: vllm`.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  parallelism:
                    description: 'How vLLM divides the model in a replica. Unset: by tensor parallelism, over `devices` x `nodes`.'
                    properties:
                      tensor:
                        description: 'Devices that split each layer. Unset: `devices` x `nodes`, divided by the other two sizes.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: Stages that each hold a run of layers. Not in a pool that hands KV over with NIXL's defaults.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      data:
                        default: 1
                        description: Copies of the attention layers, each with its own requests and KV.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      expert:
                        default: false
                        description: Whether each device holds some experts whole, instead of a slice of every expert.
                        type: boolean
                    type: object
                  topology:
                    description: 'With `nodes` above 1, where a replica''s pods run relative to each other. Unset: anywhere.'
                    properties:
                      pack:
                        description: All pods of a replica run on nodes with the same value of this label, such as one rack.
                        maxLength: 317
                        pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                        type: string
                      spread:
                        description: No two pods of a replica run on nodes with the same value of this label, such as one host.
                        maxLength: 317
                        pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - message: pack and spread need different labels
                      rule: '!has(self.pack) || !has(self.spread) || self.pack != self.spread'
                  threads:
                    description: 'Compute threads per worker. Unset: the CPUs that it may use.'
                    maximum: 1024
                    minimum: 1
                    type: integer
                  kvCache:
                    description: Where each worker keeps attention keys and values.
                    properties:
                      hot:
                        description: The back end's memory, which running requests and cached prefixes use.
                        properties:
                          size:
                            description: 'Bytes per worker, shared equally by the models. Unset: room for at least two full contexts.'
                            maxLength: 32
                            minimum: 1
                            pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                            x-kubernetes-int-or-string: true
                        type: object
                      warm:
                        description: 'Host memory for pages evicted from the hot tier. With vLLM, only on GPUs. Unset: none.'
                        properties:
                          size:
                            description: Bytes of host memory per worker.
                            maxLength: 32
                            minimum: 1
                            pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                            x-kubernetes-int-or-string: true
                        required:
                        - size
                        type: object
                      cold:
                        description: 'Disk for pages evicted from memory. They survive a restart. Not with vLLM. Unset: none.'
                        properties:
                          size:
                            description: The most bytes on disk. Workers that share a folder or a claim share this limit.
                            maxLength: 32
                            minimum: 1
                            pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                            x-kubernetes-int-or-string: true
                          claimName:
                            description: 'A PersistentVolumeClaim, so that pages outlive the pod. Unset: an emptyDir. `tercet up` ignores it.'
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - size
                        type: object
                      format:
                        default: auto
                        description: The number format of keys and values. `auto` is 16 bits. `fused` has only `bf16`.
                        enum:
                        - auto
                        - bf16
                        - f16
                        - f32
                        type: string
                    type: object
                  weightMemory:
                    description: 'Bytes of weights that each worker keeps in memory. Other models wait on disk. Unset: all stay.'
                    maxLength: 32
                    minimum: 1
                    pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                    x-kubernetes-int-or-string: true
                  autoscale:
                    description: Let the operator choose the number of replicas, to meet `slo`.
                    properties:
                      min:
                        default: 1
                        description: The fewest replicas. With 0, idle prefill or decode stops, and a request wakes it. Tools need 1.
                        maximum: 10000
                        minimum: 0
                        type: integer
                      max:
                        description: The most replicas.
                        maximum: 10000
                        minimum: 1
                        type: integer
                      scaleDownAfter:
                        default: 5m
                        description: How long the load must fit fewer replicas before any is removed.
                        maxLength: 32
                        pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                        type: string
                    required:
                    - max
                    type: object
                    x-kubernetes-validations:
                    - message: min must not be more than max
                      rule: self.min <= self.max
                  surge:
                    description: 'Whether a new replica starts before an old one stops. Unset: if they share no device, port or claim.'
                    type: boolean
                  vllm:
                    description: 'With `engine: vllm`, settings that add to or override the pool''s `vllm`.'
                    properties:
                      args:
                        description: Extra arguments for `vllm serve`, one per item. A role's follow the pool's and override them.
                        items:
                          maxLength: 16384
                          pattern: ^[^\x00]*$
                          type: string
                        maxItems: 256
                        type: array
                      blockSize:
                        description: 'Tokens in a KV block. Decode''s must be a multiple of prefill''s. Unset: the pool''s, or else vLLM''s.'
                        maximum: 65536
                        minimum: 1
                        type: integer
                      transfer:
                        description: Keys of vLLM's `--kv-transfer-config`. A role's override the pool's, which override Tercet's.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
                x-kubernetes-validations:
                - message: give replicas or autoscale, not both
                  rule: '!has(self.replicas) || !has(self.autoscale)'
                - message: parallelism's tensor x pipeline x data must equal devices x nodes
                  rule: '!has(self.parallelism) || self.?parallelism.?tensor.orValue(self.?devices.orValue(1) * self.?nodes.orValue(1) / (self.?parallelism.?pipeline.orValue(1) * self.?parallelism.?data.orValue(1))) * self.parallelism.pipeline * self.parallelism.data == self.devices * self.nodes'
                - message: topology places the pods of one replica, so it needs nodes above 1; to place pods that are replicas by themselves, use podTemplate
                  rule: '!has(self.topology) || self.nodes > 1'
              tools:
                description: 'The workers that run the model''s tool calls. Unset: none.'
                properties:
                  replicas:
                    description: 'How many replicas to run. Unset: 1 at first, and you may scale the role yourself.'
                    maximum: 10000
                    minimum: 1
                    type: integer
                  image:
                    description: 'The container image: Tercet''s, with any packages and MCP commands added. Unset: the pool''s.'
                    maxLength: 512
                    pattern: ^[!-~]+$
                    type: string
                  resources:
                    description: The container's requests and limits. Without memory, the request depends on the tools.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: What the scheduler reserves, by resource name.
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: The most that the container may use, by resource name.
                        type: object
                    type: object
                  podTemplate:
                    description: Any part of a pod template (`metadata`, `spec`), merged over the operator's and the pool's.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  builtin:
                    description: Built-in tools to offer. The only one is `python`.
                    items:
                      enum:
                      - python
                      type: string
                    maxItems: 1
                    type: array
                  mcpServers:
                    description: The MCP servers whose tools to offer.
                    items:
                      description: 'An MCP server: a URL, or a command.'
                      properties:
                        name:
                          description: What clients send as `server_label`.
                          maxLength: 32
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                          type: string
                        url:
                          description: Where it serves Streamable HTTP.
                          maxLength: 2048
                          pattern: ^https?://([A-Za-z0-9_][-A-Za-z0-9_.]*|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?([/?][!-~]*)?$
                          type: string
                        headers:
                          description: Headers for each request to `url`.
                          items:
                            description: An HTTP header for an MCP server.
                            properties:
                              name:
                                description: The header's name.
                                maxLength: 128
                                pattern: ^[-A-Za-z0-9_]+$
                                type: string
                              value:
                                description: Its literal value.
                                maxLength: 8192
                                pattern: ^[ -~]*$
                                type: string
                              valueFrom:
                                description: '`secretKeyRef`, with a `name` and a `key`. `tercet up` reads `TERCET_SECRET_<NAME>_<KEY>` instead.'
                                properties:
                                  secretKeyRef:
                                    description: An entry of a Secret.
                                    properties:
                                      name:
                                        description: The Secret's name, in the pool's namespace.
                                        maxLength: 253
                                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                        type: string
                                      key:
                                        description: The entry to read.
                                        maxLength: 253
                                        pattern: ^[-._a-zA-Z0-9]+$
                                        type: string
                                    required:
                                    - name
                                    - key
                                    type: object
                                required:
                                - secretKeyRef
                                type: object
                              prefix:
                                description: Text to put before the value from a Secret, such as `Bearer` and a space.
                                maxLength: 8192
                                pattern: ^[ -~]*$
                                type: string
                            required:
                            - name
                            type: object
                            x-kubernetes-validations:
                            - message: set exactly one of value and valueFrom
                              rule: has(self.value) != has(self.valueFrom)
                            - message: prefix goes with valueFrom; write it into value
                              rule: '!has(self.prefix) || has(self.valueFrom)'
                          maxItems: 32
                          type: array
                          x-kubernetes-list-map-keys:
                          - name
                          x-kubernetes-list-type: map
                        command:
                          description: A program in the image and its arguments. It runs confined, with no shell. `$(HOME)` is its folder.
                          items:
                            maxLength: 32768
                            pattern: ^[^\x00]*$
                            type: string
                          maxItems: 256
                          minItems: 1
                          type: array
                        env:
                          description: Environment variables for `command`.
                          items:
                            description: An environment variable of an MCP command.
                            properties:
                              name:
                                description: The variable's name.
                                maxLength: 253
                                pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                                type: string
                              value:
                                description: Its literal value.
                                maxLength: 32768
                                pattern: ^[^\x00]*$
                                type: string
                              valueFrom:
                                description: '`secretKeyRef`, with a `name` and a `key`. `tercet up` reads `TERCET_SECRET_<NAME>_<KEY>` instead.'
                                properties:
                                  secretKeyRef:
                                    description: An entry of a Secret.
                                    properties:
                                      name:
                                        description: The Secret's name, in the pool's namespace.
                                        maxLength: 253
                                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                        type: string
                                      key:
                                        description: The entry to read.
                                        maxLength: 253
                                        pattern: ^[-._a-zA-Z0-9]+$
                                        type: string
                                    required:
                                    - name
                                    - key
                                    type: object
                                required:
                                - secretKeyRef
                                type: object
                            required:
                            - name
                            type: object
                            x-kubernetes-validations:
                            - message: set exactly one of value and valueFrom
                              rule: has(self.value) != has(self.valueFrom)
                          maxItems: 64
                          type: array
                          x-kubernetes-list-map-keys:
                          - name
                          x-kubernetes-list-type: map
                        timeout:
                          default: 1m
                          description: How long one call may take.
                          maxLength: 32
                          pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                          type: string
                        shared:
                          default: false
                          description: Whether all tenants use one process or session, and so see each other's state.
                          type: boolean
                        maxTenants:
                          description: 'How many tenants get a process or session on one worker. Unset: 16 for a command, 256 for a url.'
                          maximum: 4096
                          minimum: 1
                          type: integer
                        paths:
                          description: Paths that `command` may use besides its program and its own folder.
                          items:
                            description: A file or folder that an MCP command may reach.
                            properties:
                              path:
                                description: An absolute path in the worker's container. It must exist.
                                maxLength: 1024
                                pattern: ^/([^/\x00]+(/[^/\x00]+)*/?)?$
                                type: string
                              writable:
                                default: false
                                description: Whether the command may change it too. All tenants then see the changes.
                                type: boolean
                            required:
                            - path
                            type: object
                            x-kubernetes-validations:
                            - message: this path would expose the pool's credentials; grant a narrower one
                              rule: '!self.path.matches(''^(|/etc|/var|(/var)?/run|(/proc|/etc/tercet|(/var)?/run/(secrets|tercet))(/.*)?)/?$'')'
                          maxItems: 16
                          type: array
                        confinement:
                          description: 'Whether `command` is confined. `preferred`: only where that is possible. Unset: `required`.'
                          enum:
                          - required
                          - preferred
                          - none
                          type: string
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of url and command
                        rule: has(self.url) != has(self.command)
                      - message: headers go with url; a command takes env
                        rule: '!has(self.headers) || has(self.url)'
                      - message: env goes with command; a url takes headers
                        rule: '!has(self.env) || has(self.command)'
                      - message: paths and confinement go with command; remove them
                        rule: has(self.command) || !(has(self.paths) || has(self.confinement))
                      - message: 'maxTenants has no use with shared: true; remove one of them'
                        rule: '!has(self.maxTenants) || !self.shared'
                      - message: the first item of command must name a program
                        rule: '!has(self.command) || size(self.command) == 0 || self.command[0] != '''''
                      - message: python is the name of the built-in tool; rename this server
                        rule: self.name != 'python'
                    maxItems: 32
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  sandbox:
                    description: The limits of one `python` call.
                    properties:
                      timeout:
                        default: 30s
                        description: How long a call may run.
                        maxLength: 32
                        pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                        type: string
                      memory:
                        default: 1Gi
                        description: Memory for all a call's processes, from 32Mi to 1Ti.
                        maxLength: 32
                        minimum: 1
                        pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                        x-kubernetes-int-or-string: true
                      output:
                        default: 64Ki
                        description: Standard output and standard error together, from 1Ki to 1Mi.
                        maxLength: 32
                        minimum: 1
                        pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                        x-kubernetes-int-or-string: true
                      processes:
                        default: 64
                        description: Processes and threads at one time.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      disk:
                        default: 256Mi
                        description: The size of its scratch folder, from 1Mi to 1Ti.
                        maxLength: 32
                        minimum: 1
                        pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTPE]|[KMGTPE]i)?$
                        x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations:
                    - message: memory must be from 32Mi to 1Ti
                      rule: '!quantity(string(self.memory)).isLessThan(quantity(''32Mi'')) && !quantity(string(self.memory)).isGreaterThan(quantity(''1Ti''))'
                    - message: output must be from 1Ki to 1Mi
                      rule: '!quantity(string(self.output)).isLessThan(quantity(''1Ki'')) && !quantity(string(self.output)).isGreaterThan(quantity(''1Mi''))'
                    - message: disk must be from 1Mi to 1Ti
                      rule: '!quantity(string(self.disk)).isLessThan(quantity(''1Mi'')) && !quantity(string(self.disk)).isGreaterThan(quantity(''1Ti''))'
                  concurrency:
                    default: 4
                    description: How many calls a worker runs at once in its sandbox, and on each server. Others queue.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  maxCalls:
                    default: 64
                    description: The most calls that the pool runs for one response.
                    maximum: 10000
                    minimum: 1
                    type: integer
                  loopTimeout:
                    default: 9m
                    description: How long a response that uses the pool's tools may take. OpenAI's clients retry after 10m.
                    maxLength: 32
                    pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                    type: string
                  accelerator:
                    default: cpu
                    description: The AcceleratorClass to run on. It must be a class of CPUs.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  autoscale:
                    description: Let the operator choose the number of pods, from running and queued calls.
                    properties:
                      min:
                        default: 1
                        description: The fewest replicas. With 0, idle prefill or decode stops, and a request wakes it. Tools need 1.
                        maximum: 10000
                        minimum: 0
                        type: integer
                      max:
                        description: The most replicas.
                        maximum: 10000
                        minimum: 1
                        type: integer
                      scaleDownAfter:
                        default: 5m
                        description: How long the load must fit fewer replicas before any is removed.
                        maxLength: 32
                        pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                        type: string
                    required:
                    - max
                    type: object
                    x-kubernetes-validations:
                    - message: min must not be more than max
                      rule: self.min <= self.max
                  runtimeClassName:
                    description: A RuntimeClass for the pods, such as Kata's. gVisor cannot confine tools. `tercet up` ignores it.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: 'offers no tool; add builtin: [python] or mcpServers, or remove the section'
                  rule: (has(self.builtin) && size(self.builtin) > 0) || (has(self.mcpServers) && size(self.mcpServers) > 0)
                - message: 'sandbox has no use without builtin: [python]; add that, or remove it'
                  rule: '!has(self.sandbox) || (has(self.builtin) && size(self.builtin) > 0)'
                - message: give replicas or autoscale, not both
                  rule: '!has(self.replicas) || !has(self.autoscale)'
                - message: calls queue in the workers, so one must run; set autoscale.min to 1 or more
                  rule: '!has(self.autoscale) || self.autoscale.min > 0'
              gateway:
                description: The HTTP servers that clients talk to.
                properties:
                  replicas:
                    description: 'How many replicas to run. Unset: 1 at first, and you may scale the role yourself.'
                    maximum: 10000
                    minimum: 1
                    type: integer
                  image:
                    description: 'The container image. Unset: for prefill and decode, their class''s if it names one; else the pool''s.'
                    maxLength: 512
                    pattern: ^[!-~]+$
                    type: string
                  resources:
                    description: The container's requests and limits. Without memory, the operator computes a request.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: What the scheduler reserves, by resource name.
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|[kMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: The most that the container may use, by resource name.
                        type: object
                    type: object
                  podTemplate:
                    description: Any part of a pod template (`metadata`, `spec`), merged over the operator's and the pool's.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  auth:
                    description: Who may send requests.
                    properties:
                      mode:
                        default: apiKey
                        description: Whether requests need an API key. `tercet up` asks for one only with `--keys`.
                        enum:
                        - apiKey
                        - none
                        type: string
                      secretName:
                        description: 'Your Secret: one entry per tenant, one key per line. Unset: the operator makes `<pool>-api-keys`.'
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      tenantHeader:
                        description: A header in which a trusted proxy names the tenant. Without it, the key's owner is the tenant.
                        maxLength: 128
                        pattern: ^[-A-Za-z0-9_]+$
                        type: string
                      headerInMetrics:
                        default: false
                        description: Whether metrics, which need no key, show that header's tenants instead of the key's owner.
                        type: boolean
                    type: object
                    x-kubernetes-validations:
                    - message: secretName has no use with mode none; remove one of them
                      rule: '!has(self.secretName) || self.mode == ''apiKey'''
                  service:
                    description: The Service that clients use.
                    properties:
                      type:
                        default: ClusterIP
                        description: The Service's type.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                      annotations:
                        additionalProperties:
                          type: string
                        description: The Service's annotations, such as a cloud's load balancer settings.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Extra labels for the Service.
                        type: object
                      nodePort:
                        description: 'The port on each node. Unset: Kubernetes picks one.'
                        maximum: 65535
                        minimum: 1
                        type: integer
                      externalTrafficPolicy:
                        description: '`Local` keeps clients'' addresses, and uses only nodes that run a gateway.'
                        enum:
                        - Cluster
                        - Local
                        type: string
                      loadBalancerClass:
                        description: The load balancer's implementation. Kubernetes lets it change only with `type`.
                        maxLength: 317
                        pattern: ^[!-~]+$
                        type: string
                      loadBalancerSourceRanges:
                        description: 'The networks that may use the load balancer. Unset: all.'
                        items:
                          maxLength: 43
                          pattern: ^[0-9a-fA-F.:]+/[0-9]{1,3}$
                          type: string
                        maxItems: 256
                        type: array
                      ipFamilyPolicy:
                        description: 'Whether the Service has an address in both families. Unset: one at first, and later as it was.'
                        enum:
                        - SingleStack
                        - PreferDualStack
                        - RequireDualStack
                        type: string
                      ipFamilies:
                        description: 'The Service''s address families. The first cannot change later. Unset: the cluster''s, in its order.'
                        items:
                          enum:
                          - IPv4
                          - IPv6
                          type: string
                        maxItems: 2
                        minItems: 1
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - message: two ipFamilies must differ, and need the ipFamilyPolicy PreferDualStack or RequireDualStack
                      rule: '!has(self.ipFamilies) || size(self.ipFamilies) < 2 || (self.ipFamilies[0] != self.ipFamilies[1] && has(self.ipFamilyPolicy) && self.ipFamilyPolicy != ''SingleStack'')'
                    - message: nodePort and externalTrafficPolicy need the type NodePort or LoadBalancer
                      rule: self.type != 'ClusterIP' || !(has(self.nodePort) || has(self.externalTrafficPolicy))
                    - message: loadBalancerClass and loadBalancerSourceRanges need the type LoadBalancer
                      rule: self.type == 'LoadBalancer' || !(has(self.loadBalancerClass) || has(self.loadBalancerSourceRanges))
                  cors:
                    description: Which web pages may read the gateway's replies.
                    properties:
                      origins:
                        description: 'Each page''s scheme, host and port, as `https://app.example.com`, or `*` for any. Unset: none.'
                        items:
                          maxLength: 300
                          pattern: ^([*]|[a-z][-a-z0-9+.]*://([-a-z0-9._]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?)$
                          type: string
                        maxItems: 64
                        type: array
                    type: object
                  queue:
                    description: How much work may wait. Requests beyond that get 429.
                    properties:
                      requests:
                        default: 4096
                        description: The most requests that wait for their first token, on each gateway.
                        maximum: 1000000
                        minimum: 1
                        type: integer
                      tokens:
                        default: 4000000
                        description: The most prompt tokens in waiting requests.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      maxWait:
                        default: 1m
                        description: A tenant's new requests are refused while their expected wait is longer than this.
                        maxLength: 32
                        pattern: ^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)(ms|s|m|h)([0-9]{1,6}(ms|s|m|h))*$
                        type: string
                    type: object
                  tenants:
                    description: Settings per tenant. Unlisted tenants get the defaults.
                    items:
                      description: Settings for one tenant.
                      properties:
                        name:
                          description: The name in the keys' Secret, or in `auth.tenantHeader`.
                          maxLength: 253
                          pattern: ^[!-~]+$
                          type: string
                        serviceTier:
                          default: default
                          description: The tier of its requests that name none. `flex` requests use only spare capacity.
                          enum:
                          - default
                          - flex
                          type: string
                        maxConcurrency:
                          description: 'The most requests that it may have open on each gateway. More get 429. Unset: no cap.'
                          maximum: 1000000
                          minimum: 1
                          type: integer
                      required:
                      - name
                      type: object
                    maxItems: 1024
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                type: object
            required:
            - models
            type: object
            x-kubernetes-validations:
            - message: 'vllm, prefill.vllm and decode.vllm need engine: vllm; set that, or remove them'
              rule: self.engine != 'tercet' || (!has(self.vllm) && !self.?prefill.?vllm.hasValue() && !self.?decode.?vllm.hasValue())
            - message: 'nodes and parallelism need engine: vllm; set that, or remove them and add replicas'
              rule: self.engine != 'tercet' || (self.?prefill.?nodes.orValue(1) == 1 && !self.?prefill.?parallelism.hasValue() && self.?decode.?nodes.orValue(1) == 1 && !self.?decode.?parallelism.hasValue())
            - message: 'weights: fp8 needs engine: vllm; set that, or use auto or bf16'
              rule: self.engine != 'tercet' || (self.models.all(model, model.weights != 'fp8'))
            - message: 'adapters need engine: vllm; set that, or merge each adapter into a model of its own'
              rule: self.engine != 'tercet' || (self.models.all(model, !has(model.adapters) || size(model.adapters) == 0))
            - message: 'task: embed needs engine: vllm; set that, or task: generate'
              rule: self.engine != 'tercet' || (self.models.all(model, !has(model.task) || model.task != 'embed'))
            - message: 'weights: int8 needs engine: tercet; set that, or use auto, bf16 or fp8'
              rule: self.engine != 'vllm' || (self.models.all(model, model.weights != 'int8'))
            - message: 'profile: speed needs engine: tercet; set that, or use throughput'
              rule: self.engine != 'vllm' || (self.profile != 'speed')
            - message: a vLLM server holds one model; give each of models its own pool
              rule: self.engine != 'vllm' || (size(self.models) == 1)
            - message: vLLM sends KV as it holds it; remove kvTransfer.format
              rule: self.engine != 'vllm' || (self.?kvTransfer.?format.orValue('auto') == 'auto')
            - message: 'vLLM holds KV in the weights'' format; with weights: bf16, kvCache.format must be auto or bf16'
              rule: self.engine != 'vllm' || (self.models.all(model, model.weights != 'bf16') || self.?prefill.?kvCache.?format.orValue('auto') in ['auto', 'bf16'] && self.?decode.?kvCache.?format.orValue('auto') in ['auto', 'bf16'])
            - message: vllm.metricsNamespaces has no use with networkPolicy.enabled false; remove one of them
              rule: self.engine != 'vllm' || (!self.?vllm.?metricsNamespaces.hasValue() || self.?networkPolicy.?enabled.orValue(true))
            - message: 'task: embed has no prefill workers; remove prefill, and size the pool with decode'
              rule: self.engine != 'vllm' || (!(has(self.models[0].task) && self.models[0].task == 'embed') || (self.?prefill.?replicas.orValue(0) == 0 && !self.?prefill.?autoscale.hasValue()))
            - message: 'task: embed moves no KV; remove decode.kvCache.warm and vllm.transfer'
              rule: self.engine != 'vllm' || (!(has(self.models[0].task) && self.models[0].task == 'embed') || !(self.?decode.?kvCache.?warm.hasValue() || self.?vllm.?transfer.hasValue() || self.?decode.?vllm.?transfer.hasValue()))
            - message: 'prefill.kvCache.cold needs engine: tercet; set that, or remove it'
              rule: self.engine != 'vllm' || (!self.?prefill.?kvCache.?cold.hasValue())
            - message: 'decode.kvCache.cold needs engine: tercet; set that, or remove it'
              rule: self.engine != 'vllm' || (!self.?decode.?kvCache.?cold.hasValue())
            - message: 'prefill.weightMemory needs engine: tercet; set that, or remove it'
              rule: self.engine != 'vllm' || (!self.?prefill.?weightMemory.hasValue())
            - message: 'decode.weightMemory needs engine: tercet; set that, or remove it'
              rule: self.engine != 'vllm' || (!self.?decode.?weightMemory.hasValue())
            - message: vLLM cannot convert KV; give prefill and decode the same kvCache.format, or set vllm.checkPair to false
              rule: self.engine != 'vllm' || self.?prefill.?replicas.orValue(1) == 0 || !self.?vllm.?checkPair.orValue(true) || (has(self.models[0].task) && self.models[0].task == 'embed') || (self.?prefill.?kvCache.?format.orValue('auto') in [self.?decode.?kvCache.?format.orValue('auto')])
            - message: vLLM splits KV evenly between devices; make one role's tensor size (devices x nodes, unless parallelism is set) a multiple of the other's, or set vllm.checkPair to false
              rule: self.engine != 'vllm' || self.?prefill.?replicas.orValue(1) == 0 || !self.?vllm.?checkPair.orValue(true) || (has(self.models[0].task) && self.models[0].task == 'embed') || (self.?prefill.?parallelism.?tensor.orValue(self.?prefill.?devices.orValue(1) * self.?prefill.?nodes.orValue(1) / (self.?prefill.?parallelism.?pipeline.orValue(1) * self.?prefill.?parallelism.?data.orValue(1))) % self.?decode.?parallelism.?tensor.orValue(self.?decode.?devices.orValue(1) * self.?decode.?nodes.orValue(1) / (self.?decode.?parallelism.?pipeline.orValue(1) * self.?decode.?parallelism.?data.orValue(1))) == 0 || self.?decode.?parallelism.?tensor.orValue(self.?decode.?devices.orValue(1) * self.?decode.?nodes.orValue(1) / (self.?decode.?parallelism.?pipeline.orValue(1) * self.?decode.?parallelism.?data.orValue(1))) % self.?prefill.?parallelism.?tensor.orValue(self.?prefill.?devices.orValue(1) * self.?prefill.?nodes.orValue(1) / (self.?prefill.?parallelism.?pipeline.orValue(1) * self.?prefill.?parallelism.?data.orValue(1))) == 0)
            - message: vLLM can only join KV blocks; make decode's vllm.blockSize a multiple of prefill's, or set vllm.checkPair to false
              rule: self.engine != 'vllm' || self.?prefill.?replicas.orValue(1) == 0 || !self.?vllm.?checkPair.orValue(true) || (has(self.models[0].task) && self.models[0].task == 'embed') || (self.?prefill.?vllm.?blockSize.orValue(self.?vllm.?blockSize.orValue(0)) == 0 || self.?decode.?vllm.?blockSize.orValue(self.?vllm.?blockSize.orValue(0)) % self.?prefill.?vllm.?blockSize.orValue(self.?vllm.?blockSize.orValue(0)) == 0)
            - message: two versions of vLLM cannot pair; give prefill.image and decode.image the same one, or set vllm.checkPair to false
              rule: self.engine != 'vllm' || self.?prefill.?replicas.orValue(1) == 0 || !self.?vllm.?checkPair.orValue(true) || (has(self.models[0].task) && self.models[0].task == 'embed') || (!(has(self.prefill) && has(self.prefill.image) && self.prefill.image.matches(':v?[0-9]+[.][0-9]+[.][0-9]+') && has(self.decode) && has(self.decode.image) && self.decode.image.matches(':v?[0-9]+[.][0-9]+[.][0-9]+')) || self.prefill.image.find(':v?[0-9]+[.][0-9]+[.][0-9]+').find('[0-9.]+') == self.decode.image.find(':v?[0-9]+[.][0-9]+[.][0-9]+').find('[0-9.]+'))
          status:
            description: What the operator last saw.
            properties:
              observedGeneration:
                description: The `metadata.generation` that the operator last acted on.
                type: integer
              conditions:
                description: The pool's conditions.
                items:
                  description: One condition of a pool.
                  properties:
                    type:
                      description: '`Ready` (the pool can serve), `Encrypted` or `TenantsValid`.'
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      default: ''
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that this describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              endpoint:
                description: The pool's URL inside the cluster.
                type: string
              image:
                description: The pool's image while `spec.image` is unset. Upgrading the operator keeps it.
                type: string
              podVersion:
                description: The version of the operator's pod templates. It advances when the pool's image is replaced.
                type: integer
              transports:
                description: How the pool's pods connect. The condition `Encrypted` lists what stays unencrypted.
                properties:
                  workers:
                    description: How new worker pods accept connections.
                    type: string
                  gateways:
                    description: How gateways may connect to workers. There are several only while `mutualTls` is being changed.
                    items:
                      type: string
                    type: array
                required:
                - workers
                - gateways
                type: object
              models:
                description: Each model's commit, formats and sizes. An earlier spec's models stay until the pool is ready.
                items:
                  description: What a model or an adapter was resolved to.
                  properties:
                    name:
                      description: The model's name in the spec.
                      type: string
                    source:
                      description: Its hub id or folder.
                      type: string
                    requestedRevision:
                      description: The `revision` that the spec gives.
                      type: string
                    revision:
                      description: The commit that every pod loads. A folder has none.
                      type: string
                    claimName:
                      description: The `modelCache` claim that has its files.
                      type: string
                    examinedBy:
                      description: The pool's image when the fetch Job last read its files.
                      type: string
                    callFormat:
                      description: How it writes tool calls, such as `json`, `xml` or `harmony`. With `unknown`, tools get 400.
                      type: string
                    reasoning:
                      description: The marker that opens its reasoning, `none` or `unknown`.
                      type: string
                    formatProblem:
                      description: Why a format is unknown, or that it has no chat template.
                      type: string
                    context:
                      description: The context that the pool serves, in tokens.
                      type: integer
                    engines:
                      description: Which engines can run it.
                      items:
                        description: Whether an engine can run a model, as far as the model's config says.
                        properties:
                          engine:
                            description: '`tercet` or `vllm`.'
                            type: string
                          backend:
                            description: 'For Tercet''s own engine: `fused`, or `torch` on a CPU or a GPU.'
                            type: string
                          runs:
                            description: Whether it can.
                            type: boolean
                          reason:
                            description: Why it cannot, or on what condition it can.
                            type: string
                        required:
                        - engine
                        - runs
                        type: object
                      type: array
                    weightBytes:
                      description: The memory that its weights take.
                      type: integer
                    kvBytesPerToken:
                      description: The KV memory that one token takes.
                      type: integer
                    maxContext:
                      description: The model's own limit, in tokens.
                      type: integer
                    stepMebibytes:
                      description: The memory that a step's buffers take on `fused`.
                      type: integer
                    vocabularySize:
                      description: The tokens in its vocabulary. Sampling and grammars take memory for each.
                      type: integer
                    task:
                      description: '`embed` if its checkpoint is for embeddings. The spec''s `task` wins.'
                      type: string
                    images:
                      description: True if its config has a part for images.
                      type: boolean
                    recurrent:
                      description: True if it has layers with recurrent state.
                      type: boolean
                    checkpoint:
                      description: 'With `engine: vllm`, what its layout is checked against.'
                      properties:
                        heads:
                          description: Its attention heads.
                          type: integer
                        kvHeads:
                          description: Its KV heads, unless it has latent attention or recurrent state.
                          type: integer
                        layers:
                          description: Its layers.
                          type: integer
                        dense:
                          description: True if it has no experts.
                          type: boolean
                        storedBytes:
                          description: The size of its weights as they are stored.
                          type: integer
                        quantization:
                          description: The method by which it is quantised.
                          type: string
                        codeElsewhere:
                          description: True if its code is in another repository, which vLLM downloads itself.
                          type: boolean
                      type: object
                    convertTokenizer:
                      description: True if an init container converts its vocabulary for vLLM.
                      type: boolean
                    adapterRank:
                      description: 'Set if this is a LoRA adapter: the largest rank of its matrices.'
                      type: integer
                  required:
                  - name
                  - source
                  type: object
                type: array
              prefill:
                description: Prefill's replicas.
                properties:
                  ready:
                    description: Replicas whose pods are all ready.
                    type: integer
                  wanted:
                    description: Replicas that are desired.
                    type: integer
                  summary:
                    description: 'Both, as `kubectl get` shows them: `1/2`.'
                    type: string
                required:
                - ready
                - wanted
                - summary
                type: object
              decode:
                description: Decode's replicas.
                properties:
                  ready:
                    description: Replicas whose pods are all ready.
                    type: integer
                  wanted:
                    description: Replicas that are desired.
                    type: integer
                  summary:
                    description: 'Both, as `kubectl get` shows them: `1/2`.'
                    type: string
                required:
                - ready
                - wanted
                - summary
                type: object
              tools:
                description: The tool workers' pods.
                properties:
                  ready:
                    description: Replicas whose pods are all ready.
                    type: integer
                  wanted:
                    description: Replicas that are desired.
                    type: integer
                  summary:
                    description: 'Both, as `kubectl get` shows them: `1/2`.'
                    type: string
                required:
                - ready
                - wanted
                - summary
                type: object
              toolSources:
                description: Whether the sandbox and each MCP server can be used. One that is down leaves the pool ready.
                items:
                  description: The state of the sandbox or of an MCP server.
                  properties:
                    name:
                      description: '`python`, or an MCP server''s name.'
                      type: string
                    state:
                      description: '`Down` if any worker cannot use it, and `Unknown` if no worker reports on it.'
                      enum:
                      - Up
                      - Down
                      - Starting
                      - Unknown
                      type: string
                    reason:
                      description: Why it is down, or a warning that its image does not isolate tenants.
                      type: string
                    tools:
                      description: How many tools it offers.
                      type: integer
                  required:
                  - name
                  - state
                  type: object
                type: array
              gateway:
                description: The gateway's pods.
                properties:
                  ready:
                    description: Replicas whose pods are all ready.
                    type: integer
                  wanted:
                    description: Replicas that are desired.
                    type: integer
                  summary:
                    description: 'Both, as `kubectl get` shows them: `1/2`.'
                    type: string
                required:
                - ready
                - wanted
                - summary
                type: object
              autoscaling:
                description: Why each autoscaled role has its size.
                properties:
                  prefill:
                    description: The last decision for prefill.
                    properties:
                      reason:
                        description: Why the role has its size, as one word for programs.
                        type: string
                      message:
                        default: ''
                        description: The same, for people.
                        type: string
                    required:
                    - reason
                    type: object
                  decode:
                    description: The last decision for decode.
                    properties:
                      reason:
                        description: Why the role has its size, as one word for programs.
                        type: string
                      message:
                        default: ''
                        description: The same, for people.
                        type: string
                    required:
                    - reason
                    type: object
                  tools:
                    description: The last decision for the tool workers.
                    properties:
                      reason:
                        description: Why the role has its size, as one word for programs.
                        type: string
                      message:
                        default: ''
                        description: The same, for people.
                        type: string
                    required:
                    - reason
                    type: object
                type: object
            type: object
            default:
              conditions:
              - type: Ready
                status: Unknown
                reason: WaitingForOperator
                message: no operator has read this pool; check that its pod runs (kubectl get pods -A -l app.kubernetes.io/name=tercet), and the chart's watchNamespaces
                lastTransitionTime: '1970-01-01T00:00:00Z'
        required:
        - metadata
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 50 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name names Services, so it must have at most 50 lower-case letters, digits and '-', start with a letter and not end with '-'
