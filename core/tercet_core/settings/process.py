"""The settings of gateways and workers, which `roles.py` and `engines/` build from a pool's manifest.

They travel as JSON: in the variable `TERCET_SETTINGS`, or in a file. Unknown fields are ignored and
defaults are left out, so that an operator and an image of different versions understand each other.
"""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tercet_core.errors import ManifestError

SETTINGS_VARIABLE = "TERCET_SETTINGS"
HTTP_PORT = 8000
GRPC_PORT = 9000
MCP_PORT = 9001
HEALTH_PORT = 9002
METRICS_PORT = 9090
LIVENESS_SERVICE = "tercet.v1.Liveness"
"""The gRPC health service name that fails when a worker's engine is stuck. The empty name is readiness."""
LINGER_SECONDS = 2.0
"""How long a stopping gateway keeps an idle connection, on which a request may be on its way."""
FLUSH_SECONDS = 20.0
"""How long a stopping worker may take to write its pages to the cold tier."""
HANDOVER_SECONDS = 10.0
"""How long a stopping decode worker may wait for others to fetch the KV of its unfinished sequences."""

WorkerRole = Literal["prefill", "decode"]
WORKER_ROLES: tuple[WorkerRole, ...] = ("prefill", "decode")
EngineName = Literal["tercet", "vllm"]
KvFormat = Literal["auto", "bf16", "f16", "f32"]
WireFormat = Literal["auto", "int8"]
WeightFormat = Literal["auto", "bf16", "int8", "fp8"]
Task = Literal["generate", "embed"]
Profile = Literal["throughput", "speed"]
BuiltInTool = Literal["python"]
ConfinementMode = Literal["required", "preferred", "none"]
DEFAULT_MAX_PROCESSES, DEFAULT_MAX_SESSIONS = 16, 256
"""How many tenants one worker takes for an MCP server that is a command, and for one that is a URL."""


class Settings(BaseModel):
    """A process's settings, or a part of them, with their JSON form."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    def to_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"])) or "JSON"
            raise ManifestError(f"invalid settings: {field}: {first['msg']}") from None


class ModelSettings(Settings):
    """A model that a process serves."""

    name: str
    """What clients send as `model`."""
    source: str
    """A hub id or a folder."""
    revision: str | None = None
    weights: WeightFormat = "auto"
    max_context: int | None = None
    task: Task | None = None
    """None: as the checkpoint says."""
    chat_template: str | None = None
    """Jinja source that replaces the model's own. Only gateways are given it."""
    adapter: str = ""
    """The source and revision of a LoRA adapter that this name applies to the model."""


class CredentialSettings(Settings):
    """How a pool's processes authenticate each other. Without a secret, a worker stays on loopback."""

    secrets_dir: Path | None = None
    """A file for each of the pool's secrets."""
    secret: str | None = Field(None, repr=False)
    """The secret itself, for settings that come through a pipe."""
    tls_dir: Path | None = None
    """`ca.crt`, `tls.crt` and `tls.key`, for mutual TLS."""
    tls_name: str = ""
    """The DNS name that the certificate is for."""
    health_port: int = HEALTH_PORT
    """With TLS, where the health service is served without it. A kubelet's probes cannot use TLS."""


class TransportSettings(Settings):
    """One way for a gateway to connect to workers: mutual TLS with one certificate, or plaintext."""

    name: str
    """What the gateway's report calls it."""
    tls_dir: Path | None = None
    """As in `CredentialSettings`. None: plaintext."""
    tls_name: str = ""


class ServerSettings(Settings):
    """What the settings of gateways and model workers have in common."""

    pool: str
    models: tuple[ModelSettings, ...]
    trust: CredentialSettings = CredentialSettings()
    host: str = "127.0.0.1"
    metrics_port: int = METRICS_PORT
    drain_seconds: float = 20.0
    """How long running requests may take to finish after SIGTERM."""

    @property
    def stop_seconds(self) -> float:
        """The longest from SIGTERM to the end of the last request."""
        return self.drain_seconds


class WorkerSettings(ServerSettings):
    """The settings of a prefill or decode worker."""

    role: WorkerRole
    port: int = GRPC_PORT
    backend: str = "fused"
    threads: int | None = None
    """None: as many as the CPU affinity and the cgroup's limit allow."""
    hot_bytes: int | None = None
    """KV memory, shared equally by the models. None: see `tercet_core.models.sizing`."""
    warm_bytes: int = 0
    cold_bytes: int = 0
    cold_dir: Path | None = None
    """Where the cold tier is. Workers may share one."""
    weight_bytes: int | None = None
    """The most bytes of weights in memory at one time. None: all the models'."""
    packed_dir: Path | None = None
    """Where the weights that exceed `weight_bytes` are kept."""
    kv_format: KvFormat = "auto"
    wire_format: WireFormat = "auto"
    profile: Profile = "throughput"

    @property
    def stop_seconds(self) -> float:
        handover = HANDOVER_SECONDS if self.role == "decode" else 0
        return self.drain_seconds + handover + (FLUSH_SECONDS if self.cold_bytes else 0)


class SandboxSettings(Settings):
    """The limits of one `python` call, with all the processes that it starts."""

    seconds: float = 30.0
    memory_bytes: int = 1 << 30
    output_bytes: int = 64 << 10
    processes: int = 64
    disk_bytes: int = 256 << 20


class McpValue(Settings):
    """A header's or a variable's value: `text`, then the secret in the worker's `variable`, if any."""

    text: str = ""
    variable: str | None = None


class McpServerSettings(Settings):
    """An MCP server: either `url` (Streamable HTTP) and `headers`, or `command` and `env`."""

    name: str
    url: str | None = None
    headers: dict[str, McpValue] = {}
    command: tuple[str, ...] = ()
    env: dict[str, McpValue] = {}
    timeout_seconds: float = 60.0
    """The time limit of one call."""
    shared: bool = False
    """All tenants use one process or session."""
    max_tenants: int | None = None
    paths: dict[str, bool] = {}
    """What the command may reach beside its own folder, and whether each path is writable."""
    confinement: ConfinementMode = "required"

    @property
    def secret_variables(self) -> list[str]:
        return [it.variable for it in (*self.headers.values(), *self.env.values()) if it.variable]

    @property
    def tenant_cap(self) -> int:
        return self.max_tenants or (DEFAULT_MAX_SESSIONS if self.url else DEFAULT_MAX_PROCESSES)


class ToolSettings(Settings):
    """The settings of a tool worker."""

    pool: str
    namespace: str = ""
    """Part of the tenants' ids, so that they differ from those of another pool with the same name."""
    trust: CredentialSettings = CredentialSettings()
    host: str = "127.0.0.1"
    port: int = GRPC_PORT
    mcp_port: int = MCP_PORT
    """Where gateways relay `/mcp` to. They learn it from the worker, so no Service needs to list it."""
    metrics_port: int = METRICS_PORT
    drain_seconds: float = 20.0
    builtin: tuple[BuiltInTool, ...] = ()
    sandbox: SandboxSettings = SandboxSettings()
    scratch_dir: Path | None = None
    """The parent of the calls' folders. None: the system's folder for temporary files."""
    concurrency: int = 4
    """How many calls run at once in the sandbox, and on each server. Others wait their turn."""
    servers: tuple[McpServerSettings, ...] = ()
    commands_dir: Path | None = None
    """The parent of the MCP commands' folders. None: `tercet-mcp` in the folder for temporary files."""
    protected_paths: tuple[Path, ...] = ()
    """What no MCP command may reach, beside the folders of `trust` and of other commands."""

    @property
    def stop_seconds(self) -> float:
        return self.drain_seconds


class GatewayToolSettings(Settings):
    """What a gateway knows of the pool's tools. It gets no credentials."""

    builtin: tuple[BuiltInTool, ...] = ()
    servers: dict[str, str | None] = {}
    """The MCP servers by name, each with its URL if it has one."""
    max_calls: int = 64
    """The most tool calls in one response."""
    loop_seconds: float = 540.0


class StaticWorkers(Settings):
    """Workers at fixed `host:port` addresses."""

    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...]
    tools: tuple[str, ...] = ()


class ServiceWorkers(Settings):
    """Workers behind headless Services, found by watching the Services' EndpointSlices (port `grpc`)."""

    namespace: str
    prefill_service: str
    decode_service: str
    tools_service: str | None = None


class QueueSettings(Settings):
    """Bounds on the requests that wait for their first token."""

    requests: int = 4096
    tokens: int = 4_000_000
    wait_seconds: float = 60.0


class GatewaySettings(ServerSettings):
    """The settings of a gateway."""

    port: int = HTTP_PORT
    ipv6: bool = True
    """Whether a `host` of 0.0.0.0 takes in IPv6, as it does for every other server of a pool."""
    metrics_host: str | None = None
    """None: `host`."""
    engine: EngineName = "tercet"
    workers: StaticWorkers | ServiceWorkers
    transports: tuple[TransportSettings, ...] = ()
    """Tried in order on each worker. There are several only while the pool changes from one to another.

    One whose folder this pod lacks is skipped. Empty: the one that `trust` describes.
    """
    keys_dir: Path | None = None
    """A file per tenant, named after it, with one API key per line; or one such file. None: no keys."""
    tenant_header: str | None = None
    """A header that names the tenant, set by a trusted proxy."""
    cors_origins: tuple[str, ...] = ()
    """As browsers write them in `Origin`, or `*`."""
    flex_tenants: tuple[str, ...] = ()
    """The tenants whose requests are flex by default."""
    header_in_metrics: bool = False
    """Metrics name the tenants that `tenant_header` gives. Otherwise each counts as its key's owner."""
    tenant_caps: dict[str, int] = {}
    """The most requests that a tenant may have open here."""
    queue: QueueSettings = QueueSettings()
    ttft_slo_seconds: float | None = None
    tpot_slo_seconds: float | None = None
    expects_prefill: bool = False
    """Whether prefill should always have a pod, so that it is a fault if none is listed."""
    wakes: bool = False
    """Whether decode may have no pod. If so, a request waits for as long as a pod may take to start."""
    tools: GatewayToolSettings = GatewayToolSettings()

    @property
    def stop_seconds(self) -> float:
        """Twice the drain, because an open connection may bring one last request, which gets its own."""
        return 2 * self.drain_seconds + LINGER_SECONDS
