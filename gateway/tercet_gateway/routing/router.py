"""Routes one sequence: filter the decode workers, score them, and pick the best pair that has room.

Nothing here changes a worker's state. The dispatcher does that with a `Reservation`.
"""

from tercet_gateway.routing.engine_choice import choose_engine
from tercet_gateway.routing.filters import FILTERS
from tercet_gateway.routing.query import KvSource, Route, RoutingQuery, UnschedulableReason
from tercet_gateway.routing.scorers import is_far_busier, rank
from tercet_gateway.routing.worker_state import Workers, WorkerState, decode_workers
from tercet_proto.keys import PAGE_TOKENS

SHORT_TOKENS = 64
"""Decode computes up to this many uncached tokens itself, since a handoff would bring one page at most."""
SHORT_TURN_TOKENS = 256
"""The limit if decode caches at least as many tokens, all of which prefill would first have to fetch."""


def route(query: RoutingQuery, workers: Workers) -> Route | UnschedulableReason:
    candidates, avoid = workers, query.avoid
    for passes, reason in FILTERS:
        if not (candidates := [w for w in candidates if passes(query, w)]):
            # A resumed sequence did fit a worker, which may come back, so it waits and does not fail.
            waits = avoid and reason is not UnschedulableReason.NO_ROOM
            return UnschedulableReason.NO_WORKER if waits else reason
    if query.prefer and query.prefer in candidates:
        return Route(query.prefer, decode_engine=_engine(query, query.prefer))
    candidates = [w for w in candidates if w is not avoid] or candidates
    for decode in rank(query, [w for w in candidates if _has_room(query, w)]):
        if picked := _pick(query, decode, candidates, workers):
            return picked
    return UnschedulableReason.NO_ROOM


def prefill_demand(query: RoutingQuery, workers: Workers) -> int:
    """The tokens that a prefill worker would be asked to compute, whether or not there is one."""
    if query.flex or query.prefer or not query.request.reuses_kv or query.length <= SHORT_TOKENS:
        return 0
    if not all(_needs_prefill(query, w) for w in decode_workers(workers, query.model)):
        return 0
    pages = (query.likely_pages(w) for w in workers if query.model in w.models)
    return _tokens_to_compute(query, max(pages, default=0))


def _has_room(query: RoutingQuery, decode: WorkerState) -> bool:
    if query.flex:
        return decode.has_flex_room
    return not query.decode_only_tokens or decode.has_decode_only_room


def _pick(query: RoutingQuery, decode: WorkerState, candidates: Workers, workers: Workers) -> Route | None:
    """The route through this decode worker, or None if it has to wait for room on a prefill worker."""
    draining = query.kv_source
    if draining and draining.can_decode(query.request):
        workers = [*workers, draining]
        if draining.can_serve_cache(decode, query.model) and not _needs_prefill(query, draining):
            return _build_route(query, decode, None, workers)
    if not (_needs_prefill(query, decode) and (prefills := _prefill_workers(query, decode, workers))):
        return _build_route(query, decode, None, workers)
    with_room = [w for w in prefills if query.flex or w.has_prefill_room]
    if not with_room and not _spreads_hot_prefix(query, decode, candidates):
        return None
    return _build_route(query, decode, rank(query, with_room or prefills)[0], workers)


def _needs_prefill(query: RoutingQuery, decode: WorkerState) -> bool:
    """Only reported pages count, so that a wrong prediction never leaves decode a long prompt."""
    if not query.request.reuses_kv:
        return False
    cached = query.reported_pages(decode) * PAGE_TOKENS if decode.capabilities.hits_reported_pages else 0
    return query.length - cached > max(SHORT_TOKENS, min(cached, SHORT_TURN_TOKENS))


def _prefill_workers(query: RoutingQuery, decode: WorkerState, workers: Workers) -> list[WorkerState]:
    paired = (w for w in workers if w.role == "prefill" and w.can_send_kv(decode, query.model))
    return [w for w in paired if _handoff_tokens(query) <= w.models[query.model].max_tokens]


def _spreads_hot_prefix(query: RoutingQuery, decode: WorkerState, candidates: Workers) -> bool:
    """Whether other decode workers cache the prompt, and all of those are far busier than this one.

    Prefill then fetches the pages and computes little. If it had to have room, the prefix could not spread.
    """
    weights, load = decode.models[query.model].fingerprint, decode.sequences(flex=False)
    sources = (w for w in candidates if w.capabilities.serves_peers)
    peers = (w for w in sources if w.models[query.model].fingerprint == weights)
    loads = [w.sequences(flex=False) for w in peers if not _needs_prefill(query, w)]
    return bool(loads) and is_far_busier(min(loads), load)


def _build_route(
    query: RoutingQuery, decode: WorkerState, prefill: WorkerState | None, workers: Workers
) -> Route:
    if query.decode_only_tokens:
        return Route(decode, tokens=query.decode_only_tokens)
    prompt_worker = prefill or decode
    peers = (w for w in workers if w is not prompt_worker and w.can_serve_cache(prompt_worker, query.model))
    best = max((prompt_worker, *peers), key=query.reported_pages)
    source = None if best is prompt_worker else KvSource(best, query.reported_pages(best))
    cached_pages = max(source.pages if source else 0, query.likely_pages(prompt_worker))
    tokens = _tokens_to_compute(query, cached_pages)
    return Route(decode, prefill, source, tokens, _engine(query, decode), _engine(query, prefill))


def _engine(query: RoutingQuery, worker: WorkerState | None) -> int | None:
    return choose_engine(query.keys_on(worker), worker.engines) if worker and worker.engines else None


def _tokens_to_compute(query: RoutingQuery, cached_pages: int) -> int:
    """A fully cached prompt counts as one page, so that it takes some room too."""
    total = _handoff_tokens(query)
    return min(total, max(PAGE_TOKENS, total - cached_pages * PAGE_TOKENS))


def _handoff_tokens(query: RoutingQuery) -> int:
    """Prefill sends whole pages, and decode computes at least the last position itself."""
    return (query.length - 1) // PAGE_TOKENS * PAGE_TOKENS
