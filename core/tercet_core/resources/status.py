"""What the operator reports about a pool."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field

from tercet_core.resources.base import Section
from tercet_core.resources.scaling import AutoscalingStatus


class _StatusSection(Section):
    # A newer operator may have written more than this version knows.
    model_config = ConfigDict(extra="ignore")


class PoolCondition(_StatusSection):
    type: str
    """What is reported: `Ready`, which means that the pool can serve, `Encrypted` or `TenantsValid`."""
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
    ready: int
    """Pods that are ready."""
    wanted: int
    """Pods that are asked for."""
    summary: str
    """Both, as `kubectl get` shows them: `1/2`."""

    @classmethod
    def of(cls, *, ready: int, wanted: int) -> Self:
        return cls(ready=ready, wanted=wanted, summary=f"{ready}/{wanted}")


class ModelStatus(_StatusSection):
    name: str
    """The model's name in the spec."""
    source: str
    """Its hub id or folder."""
    requested_revision: str | None = None
    """The `revision` that the spec gives."""
    revision: str | None = None
    """The commit that every pod loads. A folder has none."""
    claim_name: str | None = None
    """The `modelCache` that has its files."""
    weight_bytes: int | None = None
    """The memory that its weights take."""
    kv_bytes_per_token: int | None = None
    """The KV memory that one token takes."""
    max_context: int | None = None
    """The model's own limit, in tokens."""


class ToolSourceStatus(_StatusSection):
    name: str
    """`python`, or an MCP server's name."""
    state: Literal["Up", "Down", "Starting", "Unknown"]
    """`Down` if any worker cannot use it, and `Unknown` if no worker reports on it."""
    reason: str | None = None
    """Why it is down, or that it is up on an image that does not keep tenants apart."""
    tools: int | None = None
    """How many tools it offers."""


class TransportStatus(_StatusSection):
    """Each is `plaintext`, or for mutual TLS, `secret/` and the name of the Secret with the certificate."""

    workers: str
    """How new worker pods accept connections."""
    gateways: list[str]
    """How gateways may connect to workers. There are several only while `mutualTls` is being changed."""


class PoolStatus(_StatusSection):
    observed_generation: int | None = None
    """The `metadata.generation` that the operator last acted on."""
    conditions: Annotated[
        list[PoolCondition],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = Field(default_factory=list)
    """The pool's state, with causes."""
    endpoint: str | None = None
    """The pool's URL inside the cluster."""
    image: str | None = None
    """The image that the pool keeps while `spec.image` is unset, whatever the operator's is."""
    pod_version: int | None = None
    """Which revision of the operator's pod templates it gets. It rises when the pool's image is replaced."""
    transports: TransportStatus | None = None
    """How the pool's pods connect. The condition `Encrypted` says what that leaves unencrypted."""
    models: list[ModelStatus] = Field(default_factory=list)
    """What each model was resolved to. Those of an earlier spec follow, until the pool is ready."""
    prefill: RoleStatus | None = None
    """Prefill's pods."""
    decode: RoleStatus | None = None
    """Decode's pods."""
    tools: RoleStatus | None = None
    """The tool workers' pods."""
    tool_sources: list[ToolSourceStatus] | None = None
    """Whether the sandbox and each MCP server can be used. One that is down leaves the pool ready."""
    gateway: RoleStatus | None = None
    """The gateway's pods."""
    autoscaling: AutoscalingStatus | None = None
    """Why the autoscaled roles have the size they have."""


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
