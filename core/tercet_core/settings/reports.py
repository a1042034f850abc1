"""The reports that pods serve to the operator on their metrics port: status, load, tools and downloads."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

STATUS_PATH = "/status"
LOAD_PATH = "/load"
TOOLS_PATH = "/tools"
PROGRESS_PORT = 9091
"""Where a fetch Job answers with its `DownloadProgress`. On a host's network a worker may have 9090."""
NO_CHAT = "none"
"""The call format of a model that has no chat template."""
WINDOW_SECONDS = 10.0
POLL_SECONDS = 2.0
WAKE_WAIT_SECONDS = 600.0
"""How long gateways and the autoscaler wait for a role's first pod: for a node, an image and the weights."""


def as_line(text: str) -> str:
    return " ".join(text.split())[:300]


Amount = Annotated[float, Field(ge=0, le=1e12)]
Line = Annotated[str, AfterValidator(as_line)]
"""A text that may quote a model's files. It is cut, so that a report and a status stay small."""
State = Literal["starting", "up", "down"]


class ReportModel(BaseModel):
    """A report or a part of one.

    A report is complete in itself, so either side may restart between two of them. Unknown fields are
    ignored, so that an operator and an image of different versions understand each other.
    """

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


class DownloadProgress(ReportModel):
    """How far a fetch Job is with the source that it is downloading."""

    source: Line
    done_bytes: int = Field(ge=0)
    total_bytes: int = Field(gt=0)


class RoleConnections(ReportModel):
    """A gateway's connections to the workers of one role."""

    listed: int = 0
    """The ready workers that discovery lists."""
    connected: int = 0
    """Those of them that can be given work."""
    error: str = ""
    """Why one of the others cannot: one short line, without secrets."""


class EngineSupport(ReportModel):
    """Whether an engine, with one of its back ends, can run a model."""

    engine: Line
    backend: Line | None = None
    runs: bool
    reason: Line = ""
    """Why it cannot, or on what condition it can."""


class ModelFindings(ReportModel):
    """What a gateway found in a model's files. The status has the same fields."""

    source: str
    task: str = "generate"
    call_format: Line
    reasoning: Line
    format_problem: Line = ""
    context: int
    engines: list[EngineSupport] = []


class GatewayReport(ReportModel):
    """One gateway's answer at `/status`: whether it can serve a request, and how it reaches workers."""

    pool: str
    """The operator checks it, because a pod's address may have passed to another pool."""
    transports: list[str] = []
    """The names of the settings' transports that it can use now."""
    workers: dict[str, RoleConnections] = {}
    """By role: prefill, decode and tools."""
    unserved: dict[str, str] = {}
    """The models for which every request would fail although decode workers are connected, and why."""
    models: dict[str, ModelFindings] = {}
    """By name, the models whose files it has read."""


class GatewayLoad(ReportModel):
    """One gateway's share of the traffic. The pool's is the sum over its gateways."""

    requests: Amount = 0
    """Sequences that are queued or on a worker."""
    arrivals: Amount = 0
    """New sequences per second."""
    arriving_tokens: Amount = 0
    """Tokens per second of those that a prefill worker would have to compute."""
    queued_requests: Amount = 0
    """Sequences that wait for room on a prefill worker."""
    queued_tokens: Amount = 0
    """The tokens of those that it would have to compute."""
    queued_for_decode: Amount = 0
    """Inputs to embed and prompts to score that wait for room on a decode worker."""
    reading_tokens: Amount = 0
    """Tokens that are reserved on a prefill worker."""
    read_tokens: Amount = 0
    """Tokens per second whose reservation ends."""
    streams: Amount = 0
    """Sequences that have had their first token and wait for the next."""
    output_tokens: Amount = 0
    """Tokens per second, without each sequence's first."""


class WorkerLoad(ReportModel):
    """The workers' own figures, summed over the workers. Every gateway reports the same sums."""

    prefill_workers: Amount = 0
    prefill_busy: Amount = 0
    """Workers that have a prompt to read."""
    decode_workers: Amount = 0
    decode_busy: Amount = 0
    """Workers that run a sequence."""
    decode_running: Amount = 0
    decode_waiting: Amount = 0
    """Sequences that decode workers have no room for."""
    decode_fullness: Amount = 0
    """Each worker's share of KV pages in use, or 1 if it keeps sequences waiting."""


class PoolLoad(ReportModel):
    """A pool's load, as means over `WINDOW_SECONDS`."""

    own: GatewayLoad
    workers: WorkerLoad
    complete: bool
    """False if a gateway has just started or did not answer. The true load may then be higher."""

    @classmethod
    def combined(cls, loads: Sequence["PoolLoad"], *, complete: bool) -> Self:
        """The load that one or more gateways report together."""
        own = {name: sum(getattr(it.own, name) for it in loads) for name in GatewayLoad.model_fields}
        workers = {name: max(getattr(it.workers, name) for it in loads) for name in WorkerLoad.model_fields}
        return cls(
            own=GatewayLoad.model_construct(None, **own),
            workers=WorkerLoad(**workers),
            complete=complete and all(it.complete for it in loads),
        )


class LoadReport(PoolLoad):
    """One gateway's answer at `/load`."""

    pool: str
    """The operator checks it, because a pod's address may have passed to another pool."""


class ToolProviderState(ReportModel):
    """The state of an MCP server or of the sandbox."""

    state: State
    reason: str = ""
    """Why it is down: one short line, without secrets."""
    tools: int = 0


class ToolReport(ReportModel):
    """One tool worker's answer at `/tools`.

    The sandbox and each server have their own queue, and the figures describe the busiest. They are means
    over `WINDOW_SECONDS`. A server that is down adds nothing to them.
    """

    pool: str
    """The operator checks it, because a pod's address may have passed to another pool."""
    running: Amount = 0
    queued: Amount = 0
    capacity: int = 1
    """How many calls can run at once."""
    tenants: int = 0
    """How many tenants have a process or session here, whose state would end with this worker."""
    sandbox: ToolProviderState | None = None
    """None if the pool does not offer `python`."""
    servers: dict[str, ToolProviderState] = {}
