"""The rules that rank the workers of one role. To add one, write a function and weigh it in `SCORERS`.

A scorer rates each of the workers from 0 to 1, and higher is better.
"""

from collections.abc import Sequence

from tercet_gateway.routing.query import RoutingQuery
from tercet_gateway.routing.worker_state import Workers, WorkerState
from tercet_proto.keys import PAGE_TOKENS

_MIN_LOAD_GAP = 2
_LOAD_GAP_SHARE = 0.25
_CACHE_WRITE_PENALTY = 1 / 4
"""A shared prefix stops attracting requests once its worker has cached four times as many new tokens."""
_OWN_PREFIX_GAIN = 2


def cached_prefix(query: RoutingQuery, workers: Workers) -> list[float]:
    """The share of the prompt that a worker caches beyond what all of them do."""
    gains = _above_least([query.likely_pages(w) * PAGE_TOKENS for w in workers])
    penalties = _above_least([w.recent_cache_writes * _CACHE_WRITE_PENALTY for w in workers])
    tokens = (
        _OWN_PREFIX_GAIN * gain if _must_stay(query, worker) else max(0, gain - penalty)
        for worker, gain, penalty in zip(workers, gains, penalties, strict=True)
    )
    return [min(1.0, it / query.length) for it in tokens]


def short_prompt_queue(query: RoutingQuery, workers: Workers) -> list[float]:
    """Pending tokens that are a prefix of this prompt do not count, since waiting for them saves work."""
    pending = (
        w.pending_tokens(flex=query.flex) - w.prefix_index.predicted(query.keys_on(w)) * PAGE_TOKENS
        for w in workers
    )
    return [query.length / (query.length + max(0, tokens)) for tokens in pending]


def few_sequences(query: RoutingQuery, workers: Workers) -> list[float]:
    return [1 / (1 + w.sequences(flex=query.flex)) for w in workers]


def free_pages(query: RoutingQuery, workers: Workers) -> list[float]:
    """Only a nearly full cache counts: reports lag, and a burst must not all follow one small difference."""
    return [min(1.0, 4 * (1 - w.used_page_share)) for w in workers]


def model_loaded(query: RoutingQuery, workers: Workers) -> list[float]:
    return [query.model not in w.absent_models for w in workers]


SCORERS = {cached_prefix: 2, short_prompt_queue: 2, few_sequences: 1, free_pages: 1, model_loaded: 1}


def rank(query: RoutingQuery, workers: Workers) -> Workers:
    """Best first. Workers that are far busier than the idlest go last whatever their score. Ties rotate."""
    if len(workers) < 2:
        return workers
    scores = dict.fromkeys(workers, 0.0)
    for scorer, weight in SCORERS.items():
        for worker, score in zip(workers, scorer(query, workers), strict=True):
            scores[worker] += weight * score
    load = {w: w.sequences(flex=query.flex) for w in workers}
    least = min(load.values())
    busy = {w: is_far_busier(load[w], least) for w in workers}
    return sorted(workers, key=lambda w: (busy[w], -scores[w], w.recent_cache_writes, w.last_picked))


def is_far_busier(sequences: int, others: int) -> bool:
    return sequences - others > max(_MIN_LOAD_GAP, _LOAD_GAP_SHARE * others)


def _must_stay(query: RoutingQuery, worker: WorkerState) -> bool:
    """Whether the worker caches a conversation's own earlier turns, which no other could fetch from it."""
    return not (worker.capabilities.serves_peers or worker.prefix_index.is_shared(query.keys_on(worker)))


def _above_least(values: Sequence[float]) -> list[float]:
    least = min(values)
    return [value - least for value in values]
