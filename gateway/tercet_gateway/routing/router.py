"""One request's route. Filters remove the unfit, scores rank the rest, and the best with room is picked.

Nothing here changes a worker's state.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tercet_gateway.routing.prefix_index import PromptKeys
from tercet_gateway.routing.scorers import PrefixMatch, is_far_busier, ranked
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EngineRequest
from tercet_proto.keys import PAGE_TOKENS

SHORT_TOKENS = 64
"""Decode reads so many uncached tokens itself, since a handoff would bring a page at most."""
SHORT_TURN_TOKENS = 256
"""Or so many, if it holds at least as many: prefill would first need all of that context."""


class KvSource(NamedTuple):
    worker: WorkerState
    pages: int


class Route(NamedTuple):
    decode: WorkerState
    prefill: WorkerState | None = None
    source: KvSource | None = None
    """It holds more of the prompt than the reader."""
    tokens: int = 0
    """How many the reader is expected to compute."""

    @property
    def prompt_worker(self) -> WorkerState:
        return self.prefill or self.decode


class RetryHints(NamedTuple):
    """Of a sequence that has lost a worker."""

    avoid: WorkerState | None = None
    """It has just failed the sequence, and is a last resort."""
    kv_source: WorkerState | None = None
    """It is draining, and still has the sequence's pages."""
    suspect: bool = False
    """The sequence may be killing workers. It is tried apart from other suspects, to clear them."""


class UnschedulableReason(Enum):
    NO_ROOM = auto()
    NO_WORKER = auto()
    TOO_LONG = auto()
    NO_GRAMMARS = auto()


def route(
    request: EngineRequest,
    keys: PromptKeys,
    workers: Sequence[WorkerState],
    *,
    prefer: WorkerState | None = None,
    past: RetryHints = RetryHints(),  # noqa: B008
) -> Route | UnschedulableReason:
    """`prefer` holds the prompt's pages already."""
    model, flex, avoid = request.model, request.flex, past.avoid
    serving = [w for w in workers if can_decode(w, request)]
    if not serving:
        return UnschedulableReason.NO_WORKER
    if request.grammar and not (serving := [w for w in serving if w.models[model].grammars]):
        return UnschedulableReason.NO_WORKER if avoid else UnschedulableReason.NO_GRAMMARS
    needed = len(request.prompt) + request.max_tokens if request.max_tokens else keys.length + 1
    fitting = [w for w in serving if w.models[model].limit(flex=flex) >= needed]
    if not fitting:
        # A sequence that has begun did fit somewhere, and that worker may come back.
        return UnschedulableReason.NO_WORKER if avoid else UnschedulableReason.TOO_LONG
    if past.suspect:
        fitting = [w for w in fitting if not w.suspects & {False, flex}]
    if prefer and prefer in fitting:
        return Route(prefer)

    kv_source = past.kv_source if past.kv_source and can_decode(past.kv_source, request) else None
    lent = kv_source and not needs_prefill(kv_source, model, keys)
    workers = [*workers, kv_source] if kv_source else workers
    fitting = [w for w in fitting if w is not avoid] or fitting
    for decode in _best_first((w for w in fitting if w.has_flex_room or not flex), request, keys):
        borrows = kv_source and lent and kv_source.transport == decode.transport
        alone = borrows or not needs_prefill(decode, model, keys)
        partners = [] if alone else _partners(workers, model, decode, keys)
        if not partners:
            return _complete(Route(decode), model, keys, workers)
        with_room = [w for w in partners if w.has_room or flex]
        if not with_room and _relieves_holders(decode, fitting, model, keys):
            with_room = partners
        if with_room:
            return _complete(Route(decode, _best_first(with_room, request, keys)[0]), model, keys, workers)
    return UnschedulableReason.NO_ROOM


def can_decode(worker: WorkerState, request: EngineRequest) -> bool:
    served = worker.models.get(request.model) if worker.role == "decode" else None
    if served is None:
        return False
    if request.fingerprint is None:
        return served.model_revision == request.model_revision
    return served.fingerprint == request.fingerprint


def decode_workers(workers: Iterable[WorkerState], model: str) -> list[WorkerState]:
    return [w for w in workers if w.role == "decode" and model in w.models]


def keys_on(worker: WorkerState, model: str, keys: PromptKeys) -> Sequence[int]:
    return keys.of(worker.models[model].fingerprint)


def needs_prefill(decode: WorkerState, model: str, keys: PromptKeys) -> bool:
    """Only pages that it has reported count, so no guess leaves it a long prompt to read."""
    held = decode.prefix_index.held(keys_on(decode, model, keys)) * PAGE_TOKENS
    return keys.length - held > max(SHORT_TOKENS, min(held, SHORT_TURN_TOKENS))


def prefill_demand(request: EngineRequest, keys: PromptKeys, workers: Sequence[WorkerState]) -> int:
    """The tokens that a prefill worker would be asked to compute, whether or not there is one."""
    model = request.model
    if keys.length <= SHORT_TOKENS or not all(
        needs_prefill(w, model, keys) for w in decode_workers(workers, model)
    ):
        return 0
    pages = (w.prefix_index.likely(keys_on(w, model, keys)) for w in workers if model in w.models)
    return _to_compute(keys, max(pages, default=0))


def _best_first(
    workers: Iterable[WorkerState], request: EngineRequest, keys: PromptKeys
) -> list[WorkerState]:
    def match(worker: WorkerState) -> PrefixMatch:
        wanted = keys_on(worker, request.model, keys)
        likely = worker.prefix_index.likely(wanted)
        return PrefixMatch(likely * PAGE_TOKENS, (likely - worker.prefix_index.held(wanted)) * PAGE_TOKENS)

    return ranked(
        {worker: match(worker) for worker in workers}, request.model, keys.length, flex=request.flex
    )


def _relieves_holders(
    decode: WorkerState, others: Iterable[WorkerState], model: str, keys: PromptKeys
) -> bool:
    """Whether some hold the prompt, and all of those are far busier.

    Prefill then has little to compute. If that waited for room, a shared prefix could not spread.
    """
    weights, own = decode.models[model].fingerprint, decode.sequences(flex=False)
    holders = [
        w for w in others if w.models[model].fingerprint == weights and not needs_prefill(w, model, keys)
    ]
    return bool(holders) and all(is_far_busier(w.sequences(flex=False), own) for w in holders)


def _complete(pair: Route, model: str, keys: PromptKeys, workers: Iterable[WorkerState]) -> Route:
    reader = pair.prompt_worker
    wanted, weights = keys_on(reader, model, keys), reader.models[model].fingerprint
    reachable = (w for w in workers if w.transport == reader.transport)
    peers = (w for w in reachable if model in w.models and w.models[model].fingerprint == weights)
    best = max((KvSource(w, w.prefix_index.held(wanted)) for w in peers), key=lambda it: it.pages)
    source = best if best.pages > reader.prefix_index.held(wanted) else None
    return pair._replace(
        source=source, tokens=_to_compute(keys, max(best.pages, reader.prefix_index.likely(wanted)))
    )


def _to_compute(keys: PromptKeys, cached_pages: int) -> int:
    """Even a prompt that is all cached takes some room."""
    return min(_handoff_tokens(keys), max(PAGE_TOKENS, _handoff_tokens(keys) - cached_pages * PAGE_TOKENS))


def _handoff_tokens(keys: PromptKeys) -> int:
    """Prefill sends whole pages, and decode computes at least the last position itself."""
    return (keys.length - 1) // PAGE_TOKENS * PAGE_TOKENS


def _partners(
    workers: Iterable[WorkerState], model: str, decode: WorkerState, keys: PromptKeys
) -> list[WorkerState]:
    return [
        w
        for w in workers
        if w.role == "prefill"
        and w.transport == decode.transport
        and (served := w.models.get(model))
        and served.pairs_with(decode.models[model])
        and _handoff_tokens(keys) <= served.max_tokens
    ]
