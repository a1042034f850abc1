"""The router's input and its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tercet_gateway.routing.prefix_index import unpack_keys
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EngineRequest
from tercet_proto.keys import PAGE_TOKENS, SHORT_KEY_BYTES, page_keys, root_key


@dataclass(eq=False)
class RoutingQuery:
    """A sequence to route, with the page keys of its tokens so far."""

    request: EngineRequest
    output: Sequence[int] = ()
    prefer: WorkerState | None = None
    """A decode worker that has the prompt's pages already."""
    avoid: WorkerState | None = None
    """The worker that the sequence has lost, which is chosen only as a last resort."""
    kv_source: WorkerState | None = None
    """A draining worker that still has the sequence's pages."""
    on_last_retry: bool = False

    def __post_init__(self) -> None:
        self.model, self.flex = self.request.model, self.request.flex
        self.length = sum(map(len, self.request.inputs)) + len(self.output)
        whole = () if self.request.reuses_kv else self.request.inputs
        self.decode_only_tokens = sum(max(len(tokens), PAGE_TOKENS) for tokens in whole)
        """Those of embeddings and scored prompts, which prefill cannot take. A short one counts as a page."""
        self._cacheable = [*self.request.prompt, *self.output][:-1]  # Decode always computes the last token.
        self._keys: dict[bytes, Sequence[int]] = {}

    def keys_on(self, worker: WorkerState) -> Sequence[int]:
        """The page keys depend on the worker's weights, and are hashed once for each fingerprint."""
        fingerprint = worker.models[self.model].fingerprint
        if fingerprint not in self._keys:
            keys = page_keys(root_key(fingerprint, self.request.tenant), self._cacheable)
            self._keys[fingerprint] = unpack_keys(b"".join(key[:SHORT_KEY_BYTES] for key in keys))
        return self._keys[fingerprint]

    def reported_pages(self, worker: WorkerState) -> int:
        return worker.prefix_index.reported(self.keys_on(worker)) if self.request.reuses_kv else 0

    def likely_pages(self, worker: WorkerState) -> int:
        return worker.prefix_index.likely(self.keys_on(worker)) if self.request.reuses_kv else 0


class KvSource(NamedTuple):
    """A worker from which cached pages can be fetched, and how many it has."""

    worker: WorkerState
    pages: int


class Route(NamedTuple):
    """The workers that serve one sequence."""

    decode: WorkerState
    prefill: WorkerState | None = None
    source: KvSource | None = None
    """A worker that caches more of the prompt than `prompt_worker` does."""
    tokens: int = 0
    """How many tokens `prompt_worker` is expected to compute."""
    decode_engine: int | None = None
    """The data-parallel engine that caches the prompt. None leaves the choice to the worker."""
    prefill_engine: int | None = None

    @property
    def prompt_worker(self) -> WorkerState:
        return self.prefill or self.decode


class UnschedulableReason(Enum):
    """Why a sequence has no route. It waits in the first two cases, and fails in the others."""

    NO_ROOM = auto()
    NO_WORKER = auto()
    TOO_LONG = auto()
    NO_GRAMMARS = auto()
    NO_PROMPT_LOGPROBS = auto()
