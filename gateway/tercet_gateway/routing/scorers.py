"""Ranks the workers that could do a job: those far busier than the rest go last, and scores decide."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tercet_gateway.routing.worker_state import WorkerState

_LEAST_GAP = 2
_GAP_SHARE = 0.25
"""No cache or model draws a request to a worker with so many more sequences than the least busy one."""
_CACHE_WEIGHT = 2
_WEAR_WEIGHT = 1 / 4
"""A prefix that many share stops counting once its worker has taken four times as much that is new."""


class PrefixMatch(NamedTuple):
    """A prompt's tokens on one worker."""

    cached: int = 0
    arriving: int = 0
    """Those of them that it is still reading for another request. Waiting for them is no loss."""


def ranked(
    matches: Mapping[WorkerState, PrefixMatch], model: str, length: int, *, flex: bool = False
) -> list[WorkerState]:
    """Best first. Equals take turns."""
    if len(matches) < 2:
        return list(matches)
    least_busy = min(worker.sequences(flex=flex) for worker in matches)
    least_cached, least_worn = (
        min(matches.values()).cached,
        min(worker.recent_cache_writes for worker in matches),
    )

    def rank(worker: WorkerState) -> tuple[bool, float, float, int]:
        cached, arriving = matches[worker]
        sequences, pending = worker.sequences(flex=flex), max(0, worker.pending_tokens(flex=flex) - arriving)
        saved = max(0, cached - least_cached - _WEAR_WEIGHT * (worker.recent_cache_writes - least_worn))
        score = (
            _CACHE_WEIGHT * (saved / length - pending / (pending + length))
            + 1 / (1 + sequences)
            + _spare_pages(worker)
            + (model not in worker.absent_models)
        )
        return is_far_busier(sequences, least_busy), -score, worker.recent_cache_writes, worker.last_picked

    return sorted(matches, key=rank)


def is_far_busier(sequences: int, others: int) -> bool:
    return sequences - others > max(_LEAST_GAP, _GAP_SHARE * others)


def best_decode_worker(workers: Iterable[WorkerState], model: str) -> WorkerState:
    """For a prompt that is not known yet."""
    return ranked(dict.fromkeys(workers, PrefixMatch()), model, 1)[0]


def _spare_pages(worker: WorkerState) -> float:
    """Only a nearly full cache counts: reports lag, and a burst must not all follow one small difference."""
    return min(1.0, 4 * (1 - worker.used_page_share))
