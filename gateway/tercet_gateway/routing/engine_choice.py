"""Chooses among a worker's data-parallel engines, which have a cache each.

The worker itself balances them by load alone. It knows that better than a gateway, so it is overruled only
for a cache hit.
"""

from collections.abc import Sequence

from tercet_gateway.routing.scorers import is_far_busier
from tercet_gateway.routing.worker_state import DataParallelEngine

_MIN_GAIN = 1 / 4
"""The share of a prompt that an engine must cache beyond what all of them do."""


def choose_engine(keys: Sequence[int], engines: Sequence[DataParallelEngine]) -> int | None:
    """The rank of the engine for a prompt with these page keys. None leaves the choice to the worker."""
    pages = [engine.prefix_index.reported(keys) for engine in engines]
    loads = [engine.sequences for engine in engines]
    needed, idlest = min(pages) + max(1, _MIN_GAIN * len(keys)), min(loads)
    ranks = (it for it in range(len(pages)) if pages[it] >= needed and not is_far_busier(loads[it], idlest))
    return max(ranks, key=lambda it: (pages[it], -loads[it]), default=None)
