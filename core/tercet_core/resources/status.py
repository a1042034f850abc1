"""What the operator reports about a pool."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field

from tercet_core.resources.base import Section


class _StatusSection(Section):
    """A part of the status. Unknown fields are ignored, because a newer operator may have written them."""

    model_config = ConfigDict(extra="ignore")


class PoolCondition(_StatusSection):
    """One condition of a pool."""

    type: str
    """`Ready` (the pool can serve), `Encrypted` or `TenantsValid`."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str = ""
    """The cause, for people."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When `status` last changed."""
    observed_generation: int | None = None
    """The `metadata.generation` that this describes."""


class RoleStatus(_StatusSection):
    """A role's counts of replicas."""

    ready: int
    """Replicas whose pods are all ready."""
    wanted: int
    """Replicas that are desired."""
    summary: str
    """Both, as `kubectl get` shows them: `1/2`."""

    @classmethod
    def of(cls, *, ready: int, wanted: int) -> Self:
        return cls(ready=ready, wanted=wanted, summary=f"{ready}/{wanted}")


class EngineStatus(_StatusSection):
    """Whether an engine can run a model, as far as the model's config says."""

    engine: str
    """`tercet` or `vllm`."""
    backend: str | None = None
    """For Tercet's own engine: `fused`, or `torch` on a CPU or a GPU."""
    runs: bool
    """Whether it can."""
    reason: str | None = None
    """Why it cannot, or on what condition it can."""


class CheckpointStatus(_StatusSection):
    """What decides how vLLM can divide and load a model. A field is unset if it is not known."""

    heads: int | None = None
    """Its attention heads."""
    kv_heads: int | None = None
    """Its KV heads, unless it has latent attention or recurrent state."""
    layers: int | None = None
    """Its layers."""
    dense: bool | None = None
    """True if it has no experts."""
    stored_bytes: int | None = None
    """The size of its weights as they are stored."""
    quantization: str | None = None
    """The method by which it is quantised."""
    code_elsewhere: bool | None = None
    """True if its code is in another repository, which vLLM downloads itself."""


class ModelStatus(_StatusSection):
    """What a model or an adapter was resolved to."""

    name: str
    """The model's name in the spec."""
    source: str
    """Its hub id or folder."""
    requested_revision: str | None = None
    """The `revision` that the spec gives."""
    revision: str | None = None
    """The commit that every pod loads. A folder has none."""
    claim_name: str | None = None
    """The `modelCache` claim that has its files."""
    examined_by: str | None = None
    """The pool's image when the fetch Job last read its files."""
    call_format: str | None = None
    """How it writes tool calls, such as `json`, `xml` or `harmony`. With `unknown`, tools get 400."""
    reasoning: str | None = None
    """The marker that opens its reasoning, `none` or `unknown`."""
    format_problem: str | None = None
    """Why a format is unknown, or that it has no chat template."""
    context: int | None = None
    """The context that the pool serves, in tokens."""
    engines: list[EngineStatus] | None = None
    """Which engines can run it."""
    weight_bytes: int | None = None
    """The memory that its weights take."""
    kv_bytes_per_token: int | None = None
    """The KV memory that one token takes."""
    max_context: int | None = None
    """The model's own limit, in tokens."""
    step_mebibytes: int | None = None
    """The memory that a step's buffers take on `fused`."""
    vocabulary_size: int | None = None
    """The tokens in its vocabulary. Sampling and grammars take memory for each."""
    task: str | None = None
    """`embed` if its checkpoint is for embeddings. The spec's `task` wins."""
    images: bool | None = None
    """True if its config has a part for images."""
    recurrent: bool | None = None
    """True if it has layers with recurrent state."""
    checkpoint: CheckpointStatus | None = None
    """With `engine: vllm`, what its layout is checked against."""
    convert_tokenizer: bool | None = None
    """True if an init container converts its vocabulary for vLLM."""
    adapter_rank: int | None = None
    """Set if this is a LoRA adapter: the largest rank of its matrices."""


class ToolSourceStatus(_StatusSection):
    """The state of the sandbox or of an MCP server."""

    name: str
    """`python`, or an MCP server's name."""
    state: Literal["Up", "Down", "Starting", "Unknown"]
    """`Down` if any worker cannot use it, and `Unknown` if no worker reports on it."""
    reason: str | None = None
    """Why it is down, or a warning that its image does not isolate tenants."""
    tools: int | None = None
    """How many tools it offers."""


class TransportStatus(_StatusSection):
    """How a pool's pods connect.

    A transport is `plaintext`, or for mutual TLS, `secret/` and the name of the certificate's Secret.
    """

    workers: str
    """How new worker pods accept connections."""
    gateways: list[str]
    """How gateways may connect to workers. There are several only while `mutualTls` is being changed."""


class ScalingStatus(_StatusSection):
    """The autoscaler's last decision for one role."""

    reason: str
    """Why the role has its size, as one word for programs."""
    message: str = ""
    """The same, for people."""


class AutoscalingStatus(_StatusSection):
    """The autoscaler's last decisions."""

    prefill: ScalingStatus | None = None
    """The last decision for prefill."""
    decode: ScalingStatus | None = None
    """The last decision for decode."""
    tools: ScalingStatus | None = None
    """The last decision for the tool workers."""


class PoolStatus(_StatusSection):
    """The `status` of an InferencePool."""

    observed_generation: int | None = None
    """The `metadata.generation` that the operator last acted on."""
    conditions: Annotated[
        list[PoolCondition],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = Field(default_factory=list)
    """The pool's conditions."""
    endpoint: str | None = None
    """The pool's URL inside the cluster."""
    image: str | None = None
    """The pool's image while `spec.image` is unset. Upgrading the operator keeps it."""
    pod_version: int | None = None
    """The version of the operator's pod templates. It advances when the pool's image is replaced."""
    transports: TransportStatus | None = None
    """How the pool's pods connect. The condition `Encrypted` lists what stays unencrypted."""
    models: list[ModelStatus] = Field(default_factory=list)
    """Each model's commit, formats and sizes. An earlier spec's models stay until the pool is ready."""
    prefill: RoleStatus | None = None
    """Prefill's replicas."""
    decode: RoleStatus | None = None
    """Decode's replicas."""
    tools: RoleStatus | None = None
    """The tool workers' pods."""
    tool_sources: list[ToolSourceStatus] | None = None
    """Whether the sandbox and each MCP server can be used. One that is down leaves the pool ready."""
    gateway: RoleStatus | None = None
    """The gateway's pods."""
    autoscaling: AutoscalingStatus | None = None
    """Why each autoscaled role has its size."""


DEFAULT_STATUS = PoolStatus(
    conditions=[
        PoolCondition(
            type="Ready",
            status="Unknown",
            reason="WaitingForOperator",
            message="no operator has read this pool; check that its pod runs "
            "(kubectl get pods -A -l app.kubernetes.io/name=tercet), and the chart's watchNamespaces",
            last_transition_time="1970-01-01T00:00:00Z",
        )
    ]
)
"""The CRD's default, which the API server shows until the operator has written a status."""
