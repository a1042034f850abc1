"""InferencePool: the manifest that says which models to serve, and on what. `PoolSpec` is its `spec`.

`decode` is a `WorkerSpec`, which `PrefillSpec` inherits. A field reaches a worker through its engine's driver
(`engines/`), as `WorkerSettings` or as the engine's arguments. Every driver must honour it or refuse it.
"""

from typing import Annotated, Final, Literal

from pydantic import Field

from tercet_core.resources.base import (
    UNIQUE_NAMES,
    AnyFields,
    Image,
    ObjectName,
    Section,
    StringFormat,
    ValidationRule,
)
from tercet_core.resources.network import CorsSpec, MutualTlsSpec, NetworkPolicySpec, ServiceSpec
from tercet_core.resources.parallelism import MAX_NODES, SIZES_FILL_DEVICES, ParallelismSpec
from tercet_core.resources.pod import EnvVar, ObjectMeta
from tercet_core.resources.quantity import Duration, Size
from tercet_core.resources.role import REPLICAS_OR_AUTOSCALE, RoleSpec
from tercet_core.resources.scaling import MAX_REPLICAS, AutoscaleSpec, ScalableRole, SloSpec
from tercet_core.resources.status import PoolStatus
from tercet_core.resources.tools import ToolsSpec
from tercet_core.resources.topology import TOPOLOGY_NEEDS_NODES, TopologySpec
from tercet_core.resources.vllm import VllmOptions, VllmSpec
from tercet_core.settings.process import (
    EngineName,
    KvFormat,
    ModelSettings,
    Profile,
    QueueSettings,
    Task,
    WeightFormat,
    WireFormat,
)
from tercet_core.settings.sources import SOURCE_FORMS, SOURCE_PATTERN, is_path

POOL_KIND: Final = "InferencePool"
POOL_PLURAL: Final = "inferencepools"
# A Service's name has at most 63 characters, and a pool's children add suffixes to the pool's.
POOL_NAME = StringFormat(
    "[a-z]([-a-z0-9]*[a-z0-9])?",
    50,
    "use lower-case letters, digits and '-', starting with a letter and not ending with '-'",
)


class ModelSource(Section):
    """A name that clients use, and the files behind it."""

    name: Annotated[
        str, StringFormat("[A-Za-z0-9][-A-Za-z0-9._:/@+]*", 253, "use letters, digits and -._:/@+")
    ]
    """What clients send as `model`."""
    source: Annotated[str, StringFormat(SOURCE_PATTERN, 1024, f"give {SOURCE_FORMS}")]
    """A hub id, a folder, `pvc://claim/path`, `s3://bucket/path` or `oci://registry/name:tag`."""
    revision: Annotated[str, StringFormat("[!-~]+", 253, "give a branch, a tag or a commit")] | None = None
    """The hub's branch, tag or commit. Unset: `main`. For a URL, a digest, or a label that pins it anew."""

    rules = (
        ValidationRule(
            "a folder has no revisions; remove revision, or give a hub id as source",
            "!has(self.revision) || !self.source.matches('^[/.~]')",
            lambda model: model.revision is None or not is_path(model.source),
        ),
    )


class AdapterSpec(ModelSource):
    """A LoRA adapter, as PEFT saves it."""

    @property
    def version(self) -> str:
        return f"{self.source}@{self.revision or ''}"

    def to_settings(self) -> ModelSettings:
        return ModelSettings(**self.model_dump())


class ModelSpec(ModelSource):
    """A model to serve."""

    task: Task | None = None
    """`embed` serves `/v1/embeddings`, and needs `engine: vllm`. Unset: as the checkpoint says."""
    weights: WeightFormat = "auto"
    """The weights' number format. `auto` is 16 bits. `int8` needs `fused`, `fp8` vLLM."""
    max_context: int | None = Field(None, ge=2, le=2**31 - 1)
    """The most tokens in a prompt and its answer together. Unset: the model's own limit."""
    chat_template: str | None = Field(None, min_length=1, max_length=65_536)
    """Jinja source that replaces the model's own chat template."""
    adapters: Annotated[list[AdapterSpec], Field(max_length=32), *UNIQUE_NAMES] = Field(default_factory=list)
    """LoRA adapters of this model, which need `engine: vllm`. Clients send an adapter's name as `model`."""

    def to_settings(self, *, with_template: bool = False) -> ModelSettings:
        return ModelSettings(**self.model_dump(exclude=None if with_template else {"chat_template"}))


class ModelCacheSpec(Section):
    """The volume in which a pool's pods share model files."""

    claim_name: ObjectName
    """A PersistentVolumeClaim in the pool's namespace, mounted as `HF_HOME`."""


class HotTierSpec(Section):
    """The KV cache in the back end's memory."""

    size: Size | None = None
    """Bytes per worker, shared equally by the models. Unset: room for at least two full contexts."""


class WarmTierSpec(Section):
    """The KV cache in host memory."""

    size: Size
    """Bytes of host memory per worker."""


class ColdTierSpec(Section):
    """The KV cache on disk."""

    size: Size
    """The most bytes on disk. Workers that share a folder or a claim share this limit."""
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim, so that pages outlive the pod. Unset: an emptyDir. `tercet up` ignores it."""


class KvCacheSpec(Section):
    """A worker's KV cache: its tiers and its number format."""

    hot: HotTierSpec = HotTierSpec()
    """The back end's memory, which running requests and cached prefixes use."""
    warm: WarmTierSpec | None = None
    """Host memory for pages evicted from the hot tier. With vLLM, only on GPUs. Unset: none."""
    cold: ColdTierSpec | None = None
    """Disk for pages evicted from memory. They survive a restart. Not with vLLM. Unset: none."""
    format: KvFormat = "auto"
    """The number format of keys and values. `auto` is 16 bits. `fused` has only `bf16`."""


class KvTransferSpec(Section):
    """How KV travels from prefill to decode."""

    format: WireFormat = "auto"
    """KV's format in transit. `auto` is the sender's; `int8` halves the bytes and loses some accuracy."""


class WorkerSpec(RoleSpec):
    """The model workers of one role."""

    accelerator: ObjectName = "cpu"
    """The AcceleratorClass to run on."""
    devices: int = Field(1, ge=1, le=1024)
    """Devices of the class in each pod. 1 on `torch-cuda`."""
    nodes: int = Field(1, ge=1, le=MAX_NODES)
    """Pods in each replica. More than 1 needs `engine: vllm`."""
    parallelism: ParallelismSpec | None = None
    """How vLLM divides the model in a replica. Unset: by tensor parallelism, over `devices` x `nodes`."""
    topology: TopologySpec | None = None
    """With `nodes` above 1, where a replica's pods run relative to each other. Unset: anywhere."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Compute threads per worker. Unset: the CPUs that it may use."""
    kv_cache: KvCacheSpec = KvCacheSpec()
    """Where each worker keeps attention keys and values."""
    weight_memory: Size | None = None
    """Bytes of weights that each worker keeps in memory. Other models wait on disk. Unset: all stay."""
    autoscale: AutoscaleSpec | None = None
    """Let the operator choose the number of replicas, to meet `slo`."""
    surge: bool | None = None
    """Whether a new replica starts before an old one stops. Unset: if they share no device, port or claim."""
    vllm: VllmOptions | None = None
    """With `engine: vllm`, settings that add to or override the pool's `vllm`."""

    rules = (REPLICAS_OR_AUTOSCALE, SIZES_FILL_DEVICES, TOPOLOGY_NEEDS_NODES)

    @property
    def tensor_size(self) -> int:
        given = self.parallelism or ParallelismSpec()
        return given.tensor or self.devices * self.nodes // (given.pipeline * given.data)


class PrefillSpec(WorkerSpec):
    """The prefill workers, which a pool can do without."""

    replicas: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    """How many replicas to run. With 0, decode reads prompts itself. Unset: as for decode."""


class AuthSpec(Section):
    """How gateways authenticate requests and tell tenants apart."""

    mode: Literal["apiKey", "none"] = "apiKey"
    """Whether requests need an API key. `tercet up` asks for one only with `--keys`."""
    secret_name: ObjectName | None = None
    """Your Secret: one entry per tenant, one key per line. Unset: the operator makes `<pool>-api-keys`."""
    tenant_header: Annotated[str, StringFormat("[-A-Za-z0-9_]+", 128, "write it like X-Tenant")] | None = None
    """A header in which a trusted proxy names the tenant. Without it, the key's owner is the tenant."""
    header_in_metrics: bool = False
    """Whether metrics, which need no key, show that header's tenants instead of the key's owner."""

    rules = (
        ValidationRule(
            "secretName has no use with mode none; remove one of them",
            "!has(self.secretName) || self.mode == 'apiKey'",
            lambda auth: auth.secret_name is None or auth.mode == "apiKey",
        ),
    )


class TenantSpec(Section):
    """Settings for one tenant."""

    name: Annotated[
        str, StringFormat("[!-~]+", 253, "give the name of the tenant's entry in the keys' Secret")
    ]
    """The name in the keys' Secret, or in `auth.tenantHeader`."""
    service_tier: Literal["default", "flex"] = "default"
    """The tier of its requests that name none. `flex` requests use only spare capacity."""
    max_concurrency: int | None = Field(None, ge=1, le=1_000_000)
    """The most requests that it may have open on each gateway. More get 429. Unset: no cap."""


class QueueSpec(Section):
    """The limits of a gateway's queue."""

    requests: int = Field(QueueSettings().requests, ge=1, le=1_000_000)
    """The most requests that wait for their first token, on each gateway."""
    tokens: int = Field(QueueSettings().tokens, ge=1, le=2**31 - 1)
    """The most prompt tokens in waiting requests."""
    max_wait: Duration = "1m"
    """A tenant's new requests are refused while their expected wait is longer than this."""


class GatewaySpec(RoleSpec):
    """A pool's gateways."""

    auth: AuthSpec = AuthSpec()
    """Who may send requests."""
    service: ServiceSpec = ServiceSpec()
    """The Service that clients use."""
    cors: CorsSpec = CorsSpec()
    """Which web pages may read the gateway's replies."""
    queue: QueueSpec = QueueSpec()
    """How much work may wait. Requests beyond that get 429."""
    tenants: Annotated[list[TenantSpec], Field(max_length=1024), *UNIQUE_NAMES] = Field(default_factory=list)
    """Settings per tenant. Unlisted tenants get the defaults."""


class PoolSpec(Section):
    """The `spec` of an InferencePool. Checks that depend on the engine are in its driver's `rules`."""

    models: Annotated[list[ModelSpec], Field(min_length=1, max_length=32), *UNIQUE_NAMES]
    """The models to serve. Every worker can run all of them. With `engine: vllm`, exactly one."""
    engine: EngineName = "tercet"
    """The engine that runs the models."""
    vllm: VllmSpec | None = None
    """With `engine: vllm`, settings for the servers of both roles."""
    kv_transfer: KvTransferSpec = KvTransferSpec()
    """The handoff from prefill to decode."""
    image: Image | None = None
    """The image for roles that name no other. Unset: `status.image`, at first the operator's."""
    profile: Profile = "throughput"
    """`throughput` fills the batch. `speed` caps it to keep `slo.tpot`, and speculates by prompt lookup."""
    slo: SloSpec = SloSpec()
    """The latency that requests should get. Autoscaling aims for it, and dashboards and alerts show it."""
    drain_timeout: Duration = "2m"
    """How long a stopping pod may finish its requests. A worker then hands the rest to another."""
    network_policy: NetworkPolicySpec = NetworkPolicySpec()
    """Who may connect to the pool's pods."""
    mutual_tls: MutualTlsSpec = MutualTlsSpec()
    """Encryption between the pool's pods. `tercet up` ignores it, since its workers listen on loopback."""
    model_cache: ModelCacheSpec | None = None
    """Where pods keep model files. Unset: each pod downloads its own. `tercet up` uses your own cache."""
    env: Annotated[list[EnvVar], Field(max_length=256), *UNIQUE_NAMES] = Field(default_factory=list)
    """Environment variables for every role."""
    pod_template: AnyFields | None = None
    """A pod template for every role, under the role's own. It calls each role's container `main`."""
    prefill: PrefillSpec = PrefillSpec()
    """The workers that read prompts."""
    decode: WorkerSpec = WorkerSpec()
    """The workers that write tokens."""
    tools: ToolsSpec | None = None
    """The workers that run the model's tool calls. Unset: none."""
    gateway: GatewaySpec = GatewaySpec()
    """The HTTP servers that clients talk to."""

    def adapters(self) -> list[AdapterSpec]:
        return [adapter for model in self.models for adapter in model.adapters]

    @property
    def embeds(self) -> bool:
        return any(model.task == "embed" for model in self.models)

    def scalable(self) -> dict[ScalableRole, WorkerSpec | ToolsSpec]:
        """The roles that this pool has behind its gateway. Each has `accelerator` and `autoscale`."""
        roles: dict[ScalableRole, WorkerSpec | ToolsSpec] = {"prefill": self.prefill, "decode": self.decode}
        if self.tools:
            roles["tools"] = self.tools
        return roles


class PoolMetadata(ObjectMeta):
    """A pool's `metadata`, whose name must be short enough for its Services' names."""

    name: Annotated[str, POOL_NAME]


class InferencePool(Section):
    """Serves language models from prefill, decode and tool workers behind an OpenAI-compatible gateway."""

    api_version: Literal["tercet.dev/v1alpha1"] = "tercet.dev/v1alpha1"
    kind: Literal["InferencePool"] = POOL_KIND
    metadata: PoolMetadata
    spec: PoolSpec
    """What to serve, and on what."""
    status: PoolStatus = PoolStatus()
    """What the operator last saw."""
