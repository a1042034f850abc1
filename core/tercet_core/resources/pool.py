"""InferencePool: the one manifest that says what to serve and on what."""

from typing import Annotated, Final, Literal

from pydantic import Field

from tercet_core.resources.base import Image, ObjectName, Section, StringFormat, UniqueNames, ValidationRule
from tercet_core.resources.duration import Duration
from tercet_core.resources.network import MutualTlsSpec, NetworkPolicySpec, ServiceSpec
from tercet_core.resources.pod import EnvVar, ObjectMeta
from tercet_core.resources.quantity import Size
from tercet_core.resources.role import REPLICAS_OR_AUTOSCALE, RoleSpec
from tercet_core.resources.scaling import MAX_REPLICAS, AutoscaleSpec, ScalableRole, SloSpec
from tercet_core.resources.status import PoolStatus
from tercet_core.resources.tools import ToolsSpec
from tercet_core.resources.vllm import VllmOptions, VllmSpec
from tercet_core.settings.process import (
    EngineName,
    KvFormat,
    ModelSettings,
    Profile,
    QueueSettings,
    WeightFormat,
    WireFormat,
    WorkerRole,
)

POOL_KIND: Final = "InferencePool"
POOL_PLURAL: Final = "inferencepools"
# A Service's name has at most 63 characters, and a pool's children add suffixes to the pool's.
POOL_NAME = StringFormat(
    "[a-z]([-a-z0-9]*[a-z0-9])?",
    50,
    "use lower-case letters, digits and '-', starting with a letter and not ending with '-'",
)


class ModelSpec(Section):
    name: Annotated[
        str, StringFormat("[A-Za-z0-9][-A-Za-z0-9._:/@+]*", 253, "use letters, digits and -._:/@+")
    ]
    """What clients send as `model`."""
    source: Annotated[str, StringFormat(r"[^\x00-\x1f]+", 1024, "give a hub id or a folder, on one line")]
    """A Hugging Face hub id, or a folder of model files."""
    revision: Annotated[str, StringFormat("[!-~]+", 253, "give a branch, a tag or a commit")] | None = None
    """The branch, tag or commit on the hub. Unset: `main`."""
    weights: WeightFormat = "auto"
    """The number format that weights are held in. `auto` is 16 bits. `int8` needs `fused`, `fp8` vLLM."""
    max_context: int | None = Field(None, ge=2, le=2**31 - 1)
    """The most tokens in a prompt and its answer together. Unset: the model's own limit."""
    chat_template: str | None = Field(None, min_length=1, max_length=65_536)
    """Jinja source that replaces the model's own chat template."""

    rules = (
        ValidationRule(
            "a folder has no revisions; remove revision, or give a hub id as source",
            "!has(self.revision) || !self.source.matches('^[/.~]')",
            lambda model: model.revision is None or not model.source.startswith(("/", ".", "~")),
        ),
    )

    def to_settings(self, *, with_template: bool = False) -> ModelSettings:
        return ModelSettings(
            name=self.name,
            source=self.source,
            revision=self.revision,
            weights=self.weights,
            max_context=self.max_context,
            chat_template=self.chat_template if with_template else None,
        )


class ModelCacheSpec(Section):
    claim_name: ObjectName
    """A PersistentVolumeClaim in the pool's namespace, mounted as `HF_HOME`."""


class HotTierSpec(Section):
    size: Size | None = None
    """Bytes for each worker, shared equally by the models. Unset: room for at least two full contexts."""


class WarmTierSpec(Section):
    size: Size
    """Bytes of host memory for each worker."""


class ColdTierSpec(Section):
    size: Size
    """The most bytes on disk. Workers that share a folder, as on a claim, share this too."""
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim, so that pages outlive the pod. Unset: an emptyDir. `tercet up` ignores it."""


class KvCacheSpec(Section):
    hot: HotTierSpec = HotTierSpec()
    """The back end's memory, which running requests and cached prefixes use."""
    warm: WarmTierSpec | None = None
    """Host memory for pages that the hot tier has no room for. With vLLM, only on GPUs. Unset: none."""
    cold: ColdTierSpec | None = None
    """Disk for pages that memory has no room for. They survive a restart. Not with vLLM. Unset: none."""
    format: KvFormat = "auto"
    """The number format that keys and values are held in. `auto` is 16 bits. `fused` has only `bf16`."""


class KvTransferSpec(Section):
    format: WireFormat = "auto"
    """How KV travels. `auto` is the sender's own format; `int8` halves the bytes and loses some accuracy."""


class WorkerSpec(RoleSpec):
    accelerator: ObjectName = "cpu"
    """The AcceleratorClass to run on."""
    devices: int = Field(1, ge=1, le=1024)
    """How many of the class's `resourceName` a pod gets; vLLM's tensor-parallel size. 1 on `torch-cuda`."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Compute threads for each worker. Unset: the CPUs that it may use."""
    kv_cache: KvCacheSpec = KvCacheSpec()
    """Where each worker keeps attention keys and values."""
    weight_memory: Size | None = None
    """Bytes of weights that each worker keeps in memory. Other models wait on disk. Unset: all stay."""
    autoscale: AutoscaleSpec | None = None
    """Let the operator choose the number of pods, to meet `slo`."""
    surge: bool | None = None
    """Whether a new pod starts before an old one stops. Unset: if pods need no device or cold-tier claim."""
    vllm: VllmOptions | None = None
    """With `engine: vllm`, what this role sets beside or instead of the pool's `vllm`."""

    rules = (REPLICAS_OR_AUTOSCALE,)


class PrefillSpec(WorkerSpec):
    replicas: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    """How many pods to run. With 0, decode reads prompts itself. Unset: as for decode."""


class AuthSpec(Section):
    mode: Literal["apiKey", "none"] = "apiKey"
    """Whether requests need an API key. `tercet up` asks for one only with `--keys`."""
    secret_name: ObjectName | None = None
    """Your Secret, with an entry per tenant and a key a line. Unset: the operator makes `<pool>-api-keys`."""
    tenant_header: Annotated[str, StringFormat("[-A-Za-z0-9_]+", 128, "write it like X-Tenant")] | None = None
    """A header in which a trusted proxy names the tenant. A request without it is its key's owner's."""
    header_in_metrics: bool = False
    """Whether metrics, which need no key, show that header's names. Otherwise they show the key's owner."""

    rules = (
        ValidationRule(
            "secretName has no use with mode none; remove one of them",
            "!has(self.secretName) || self.mode == 'apiKey'",
            lambda auth: auth.secret_name is None or auth.mode == "apiKey",
        ),
    )


class TenantSpec(Section):
    name: Annotated[
        str, StringFormat("[!-~]+", 253, "give the name of the tenant's entry in the keys' Secret")
    ]
    """As in the keys' Secret, or in `auth.tenantHeader`."""
    service_tier: Literal["default", "flex"] = "default"
    """The class of its requests that name none. `flex` work uses what other requests leave."""
    max_concurrency: int | None = Field(None, ge=1, le=1_000_000)
    """The most requests that it may have open on each gateway. More get 429. Unset: no cap."""


class QueueSpec(Section):
    requests: int = Field(QueueSettings().requests, ge=1, le=1_000_000)
    """The most requests that wait for their first token, on each gateway."""
    tokens: int = Field(QueueSettings().tokens, ge=1, le=2**31 - 1)
    """The most tokens in their prompts."""
    max_wait: Duration = "1m"
    """A tenant's requests are refused while a new one would be likely to wait longer than this."""


class GatewaySpec(RoleSpec):
    auth: AuthSpec = AuthSpec()
    """Who may send requests."""
    service: ServiceSpec = ServiceSpec()
    """The Service that clients use."""
    queue: QueueSpec = QueueSpec()
    """How much work may wait. Requests beyond that get 429."""
    tenants: Annotated[list[TenantSpec], Field(max_length=1024), UniqueNames()] = Field(default_factory=list)
    """Settings for single tenants. One that is not listed has the defaults."""


class PoolSpec(Section):
    models: Annotated[list[ModelSpec], Field(min_length=1, max_length=32), UniqueNames()]
    """The models to serve. Every worker can run all of them. With `engine: vllm`, exactly one."""
    engine: EngineName = "tercet"
    """What runs the models."""
    vllm: VllmSpec | None = None
    """With `engine: vllm`, settings for the servers of both roles."""
    kv_transfer: KvTransferSpec = KvTransferSpec()
    """The handoff from prefill to decode."""
    image: Image | None = None
    """The image for roles that name no other. Unset: the one in `status.image`, at first the operator's."""
    profile: Profile = "throughput"
    """`throughput` fills the batch. `speed` caps it to keep `slo.tpot`, and speculates by prompt lookup."""
    slo: SloSpec = SloSpec()
    """The latency that requests should get. Autoscaling aims for it, and dashboards and alerts show it."""
    drain_timeout: Duration = "2m"
    """How long a stopping pod may go on with its requests. A worker then hands the rest to another."""
    network_policy: NetworkPolicySpec = NetworkPolicySpec()
    """Who may connect to the pool's pods."""
    mutual_tls: MutualTlsSpec = MutualTlsSpec()
    """Encryption between the pool's pods. `tercet up` ignores it, since its workers listen on loopback."""
    model_cache: ModelCacheSpec | None = None
    """Where pods keep model files. Unset: each pod downloads its own. `tercet up` uses your own cache."""
    env: Annotated[list[EnvVar], Field(max_length=256), UniqueNames()] = Field(default_factory=list)
    """Environment variables for every role."""
    prefill: PrefillSpec = PrefillSpec()
    """The workers that read prompts."""
    decode: WorkerSpec = WorkerSpec()
    """The workers that write tokens."""
    tools: ToolsSpec | None = None
    """The workers that run what the model asks for. Unset: there are none."""
    gateway: GatewaySpec = GatewaySpec()
    """The HTTP servers that clients talk to."""

    def workers(self, role: WorkerRole) -> WorkerSpec:
        return self.prefill if role == "prefill" else self.decode

    def scalable(self) -> dict[ScalableRole, WorkerSpec | ToolsSpec]:
        """The roles that this pool has behind its gateway. Each has `accelerator` and `autoscale`."""
        roles: dict[ScalableRole, WorkerSpec | ToolsSpec] = {"prefill": self.prefill, "decode": self.decode}
        if self.tools:
            roles["tools"] = self.tools
        return roles


class PoolMetadata(ObjectMeta):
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
