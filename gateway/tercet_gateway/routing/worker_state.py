"""What a gateway knows of each worker."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet_core.settings.process import EngineName, WorkerRole
from tercet_gateway.routing.prefix_index import PrefixIndex
from tercet_gateway.types.request import ModelRevision

_FLEX_AHEAD = 8
"""So many flex sequences may wait on a decode worker. The rest wait where any worker can take them."""
_VLLM_FLEX_SEQUENCES = 32
_VLLM_FLEX_PAGE_SHARE = 0.5
"""vLLM does not stop a running sequence to admit a more urgent one, so room is kept for those."""


class ServedModel(NamedTuple):
    model_revision: ModelRevision
    fingerprint: bytes
    max_tokens: int
    pairing: bytes = b""
    """What else a handoff needs equal. Our own workers negotiate everything but the weights."""
    max_flex_tokens: int = 0
    grammars: bool = True

    def limit(self, *, flex: bool) -> int:
        return max(self.max_tokens, self.max_flex_tokens) if flex else self.max_tokens

    def pairs_with(self, other: "ServedModel") -> bool:
        return self.fingerprint == other.fingerprint and self.pairing == other.pairing


@dataclass(slots=True)
class InflightLoad:
    """This gateway's own part of one class of a worker's work, which is never out of date."""

    sequences: int = 0
    unread: int = 0
    """Those of the sequences whose prompts are still being read."""
    tokens: int = 0
    """Prompt tokens that it has yet to compute."""


@dataclass(slots=True, eq=False)
class WorkerState:
    """One worker process. A process that replaces it gets a new state."""

    role: WorkerRole
    address: str
    instance: str
    models: Mapping[str, ServedModel] = field(default_factory=dict)
    room_tokens: int = 0
    draining: bool = False
    engine: EngineName = "tercet"
    transport: object = None
    """What the gateway reaches it by. Two workers can exchange KV only if theirs is the same."""
    # As the worker last reported them, over all gateways. The first four count flex work only on vLLM.
    reported_sequences: int = 0
    reported_waiting: int = 0
    reported_tokens: int = 0
    used_page_share: float = 0.0
    absent_models: Collection[str] = ()
    reported_flex: int = 0
    takes_logit_bias: bool = True
    """False for a vLLM server that speculates."""
    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)

    inflight: InflightLoad = field(default_factory=InflightLoad)
    inflight_flex: InflightLoad = field(default_factory=InflightLoad)
    recent_cache_writes: float = 0.0
    """Tokens that this gateway has lately added to its cache."""
    last_picked: int = 0
    suspects: set[bool] = field(default_factory=set)
    """For each sequence that is on its last try here, whether it is flex. Those may wait long."""

    def sequences(self, *, flex: bool) -> int:
        """Those that a new sequence of that class would compete with."""
        interactive = max(self.inflight.sequences, self.reported_sequences)
        return interactive + (max(self.inflight_flex.sequences, self.reported_flex) if flex else 0)

    def pending_tokens(self, *, flex: bool) -> int:
        return max(self.inflight.tokens, self.reported_tokens) + (self.inflight_flex.tokens if flex else 0)

    @property
    def has_room(self) -> bool:
        """For another interactive prompt, however long."""
        return self.role == "prefill" and self.inflight.tokens < max(self.room_tokens, 1)

    @property
    def has_flex_room(self) -> bool:
        own = self.inflight_flex
        if self.role != "decode" or own.unread >= _FLEX_AHEAD:
            return False
        if self.engine == "vllm" and own.sequences:
            spare = self.used_page_share < _VLLM_FLEX_PAGE_SHARE and not self.reported_waiting
            return spare and own.sequences < _VLLM_FLEX_SEQUENCES
        return True
