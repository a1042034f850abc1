"""What a gateway knows about each prefill or decode worker."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tercet_core.settings.process import Task, WorkerRole
from tercet_gateway.routing.prefix_index import PrefixIndex
from tercet_gateway.types.request import EngineRequest, ModelRevision

_MAX_PREFILLING_FLEX = 8
"""Per decode worker. Further flex sequences wait in the gateway, where any worker can take them."""
# A worker that cannot preempt flex sequences keeps room for interactive ones with these limits.
_MAX_FLEX_SEQUENCES = 32
_MAX_FLEX_PAGE_SHARE = 0.5


class WorkerCapabilities(NamedTuple):
    """What a worker's engine can do. The defaults describe a worker that speaks Tercet's protocol."""

    reports_cache: bool = True
    """It tells the gateway of all the KV pages that it has."""
    report_lag_seconds: float = 0.0
    """How long after a prompt's first token the report of its pages may arrive."""
    hits_reported_pages: bool = True
    """It is sure to reuse the pages that it has reported, so they may spare a prompt its prefill worker."""
    serves_peers: bool = True
    """Other workers can fetch its cached pages."""
    has_instance_id: bool = True
    """Its `instance` differs for each process, so the gateway can tell a restart from a pause."""
    preempts_flex: bool = True
    """It stops running flex sequences to admit interactive ones."""
    kv_transports: frozenset[Literal["pages", "nixl"]] = frozenset({"pages"})
    """The mechanisms by which it can send or receive KV. They are unrelated to TLS."""


class ServedModel(NamedTuple):
    """A model as one worker has loaded it."""

    model_revision: ModelRevision
    fingerprint: bytes
    max_tokens: int
    pairing: bytes = b""
    """A digest of the settings that both sides of a handoff must share. Empty if they negotiate them."""
    max_flex_tokens: int = 0
    grammars: bool = True
    prompt_logprobs: bool = True
    images: bool = False
    task: Task = "generate"
    alias: str = ""
    """The name under which the worker knows it, if that is another."""

    def context(self, *, flex: bool) -> int:
        return max(self.max_tokens, self.max_flex_tokens) if flex else self.max_tokens


@dataclass(slots=True)
class InflightLoad:
    """The interactive or flex work that this gateway has on a worker. Unlike a report, it never lags."""

    sequences: int = 0
    prefilling: int = 0
    """How many of the sequences are still in prefill."""
    tokens: int = 0
    """Prompt tokens that the worker has yet to compute."""
    decode_only_tokens: int = 0
    """Those of them that belong to embeddings and scored prompts."""
    has_last_retry: bool = False
    """One of the sequences is on its last retry, and has had no token yet."""


@dataclass(slots=True)
class DataParallelEngine:
    """One of several engines behind a worker's address."""

    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    sequences: int = 0
    """Those of the worker's last report, and those that this gateway has sent to the engine since."""


@dataclass(slots=True, eq=False)
class WorkerState:
    """One worker process: its models, load and cache. A process that replaces it gets a new state."""

    role: WorkerRole
    address: str
    instance: str
    models: Mapping[str, ServedModel] = field(default_factory=dict)
    room_tokens: int = 0
    """It gets further interactive prompts while it has fewer tokens to compute than this.

    For a decode worker that holds only for embeddings and scored prompts.
    """
    capabilities: WorkerCapabilities = field(default_factory=WorkerCapabilities)
    draining: bool = False
    transport: object = None
    """The `WorkerTransport` (plaintext or a TLS certificate) on which the gateway reaches it."""

    # The worker's last report, over all gateways. If it `preempts_flex`, only `reported_flex` counts flex.
    reported_sequences: int = 0
    reported_waiting: int = 0
    reported_tokens: int = 0
    used_page_share: float = 0.0
    reported_flex: int = 0
    absent_models: Collection[str] = ()
    takes_logit_bias: bool = True
    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    engines: Sequence[DataParallelEngine] = ()
    """By rank. Empty unless it has several, and reports their caches."""

    # Kept by this gateway's reservations.
    inflight: InflightLoad = field(default_factory=InflightLoad)
    inflight_flex: InflightLoad = field(default_factory=InflightLoad)
    recent_cache_writes: float = 0.0
    """A decaying sum of the tokens that were added to its cache."""
    last_picked: int = 0

    def sequences(self, *, flex: bool) -> int:
        """How many sequences a new one of that service tier would compete with."""
        interactive = max(self.inflight.sequences, self.reported_sequences)
        return interactive + (max(self.inflight_flex.sequences, self.reported_flex) if flex else 0)

    def pending_tokens(self, *, flex: bool) -> int:
        return max(self.inflight.tokens, self.reported_tokens) + (self.inflight_flex.tokens if flex else 0)

    @property
    def has_prefill_room(self) -> bool:
        """Whether it takes another interactive prompt, of any length."""
        return self.role == "prefill" and self.inflight.tokens < max(self.room_tokens, 1)

    @property
    def has_decode_only_room(self) -> bool:
        """Whether it takes another interactive batch of embeddings or prompt to score."""
        return self.role == "decode" and self.inflight.decode_only_tokens < max(self.room_tokens, 1)

    @property
    def has_flex_room(self) -> bool:
        """Reported load counts only without `preempts_flex`. Such a worker's client signals new room."""
        flex = self.inflight_flex
        if self.role != "decode" or flex.prefilling >= _MAX_PREFILLING_FLEX:
            return False
        if self.capabilities.preempts_flex or not flex.sequences:
            return True
        spare = self.used_page_share < _MAX_FLEX_PAGE_SHARE and not self.reported_waiting
        return spare and flex.sequences < _MAX_FLEX_SEQUENCES

    def output_limit(self, request: EngineRequest) -> int:
        context = self.models[request.model].context(flex=request.flex)
        return request.max_tokens or context - len(request.prompt)

    def can_decode(self, request: EngineRequest) -> bool:
        """A new request needs the revision that it was tokenised for, and a resumed one the same weights."""
        served = self.models.get(request.model) if self.role == "decode" else None
        if served is None or served.task != request.task:
            return False
        if request.fingerprint is None:
            return served.model_revision == request.model_revision
        return served.fingerprint == request.fingerprint

    def can_send_kv(self, receiver: "WorkerState", model: str) -> bool:
        """Whether `receiver`, which has the model, can use KV from this worker."""
        ours, theirs = self.models.get(model), receiver.models[model]
        return (
            ours is not None
            and (ours.fingerprint, ours.pairing) == (theirs.fingerprint, theirs.pairing)
            and self.transport == receiver.transport
            and bool(self.capabilities.kv_transports & receiver.capabilities.kv_transports)
        )

    def can_serve_cache(self, receiver: "WorkerState", model: str) -> bool:
        """Whether `receiver` can fetch pages that this worker has cached, without a handoff."""
        return self.capabilities.serves_peers and self.can_send_kv(receiver, model)


Workers = Sequence[WorkerState]


def decode_workers(workers: Workers, model: str) -> list[WorkerState]:
    return [w for w in workers if w.role == "decode" and model in w.models]
