"""Fairness between tenants and to flex work: which sequence is admitted, preempted or promoted next."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from tercet_workers.scheduling.sequence import Sequence

PATIENCE_SECONDS = 10.0
_PROMOTION_TOKENS = 64


class TenantQueue:
    """Sequences that wait for pages. Tenants take turns, and each tenant's sequences keep their order."""

    def __init__(self) -> None:
        # By root key, which stands for the tenant. The one that has waited longest for a turn is first.
        self._queues: dict[bytes, deque[Sequence]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        queue = self._queues.setdefault(sequence.root_key, deque())
        queue.insert(0 if first else len(queue), sequence)
        self._length += 1

    def remove(self, sequence: Sequence, *, served: bool = False) -> None:
        queue = self._queues[sequence.root_key]
        queue.remove(sequence)
        self._length -= 1
        if served or not queue:
            del self._queues[sequence.root_key]
        if queue:
            self._queues[sequence.root_key] = queue

    def next(self, running: Iterable[Sequence], eligible: Callable[[Sequence], bool]) -> Sequence | None:
        """The first eligible sequence of the tenant that has the fewest `running`."""
        counts = Counter(sequence.root_key for sequence in running)
        heads = filter(None, (next(filter(eligible, queue), None) for queue in self._queues.values()))
        return min(heads, key=lambda sequence: counts[sequence.root_key], default=None)


def preemption_victim(active: list[Sequence]) -> Sequence:
    """Flex work first, then sequences that wait for KV, then the newest of the tenant with the most."""
    counts: Counter[tuple[bool, bytes]] = Counter()
    ranks = []
    for age, sequence in enumerate(active):
        counts[group := (sequence.preemptible, sequence.root_key)] += 1
        ranks.append((sequence.preemptible, sequence.waiting_for_kv, counts[group], age))
    return active[max(ranks)[-1]]


class StarvationGuard:
    """Promotes a flex sequence that starves under interactive load, one at a time, for a few tokens."""

    def __init__(self) -> None:
        self._promoted: Sequence | None = None
        self._tokens_left = 0
        self._last_progress = 0.0
        self._next_promotion = 0.0

    def starving(self, running: list[Sequence], waiting: Sequence | None, now: float) -> Sequence | None:
        """The sequence to promote, if any. One that waits behind advancing flex work is not starving."""
        if self._promoted or now < self._next_promotion:
            return None
        if running:
            sequence = min(running, key=lambda it: it.progress_time)
            return sequence if now - sequence.progress_time > PATIENCE_SECONDS else None
        if waiting and now - max(waiting.progress_time, self._last_progress) > PATIENCE_SECONDS:
            return waiting
        return None

    def promote(self, sequence: Sequence) -> None:
        self._promoted, self._tokens_left = sequence, _PROMOTION_TOKENS
        sequence.preemptible = False

    def on_computed(self, sequence: Sequence, start: int, end: int, now: float) -> None:
        """Record a flex sequence's progress. Positions that it had to recompute lengthen its promotion."""
        new = max(0, end - max(start, sequence.furthest))
        if new:
            sequence.furthest = end
            sequence.progress_time = self._last_progress = now
        if sequence is self._promoted:
            self._tokens_left += (end - start - new) - new
            if self._tokens_left <= 0 or (new and sequence.overflows):  # An overflow step stalls all others.
                self._promoted, self._next_promotion = None, now + PATIENCE_SECONDS
                sequence.preemptible, sequence.token_deadline = True, 0.0

    def forget(self, sequence: Sequence) -> None:
        if sequence is self._promoted:
            self._promoted, self._next_promotion = None, sequence.progress_time + PATIENCE_SECONDS
