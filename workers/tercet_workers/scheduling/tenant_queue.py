"""Fairness between tenants: which sequence is admitted next, and which is preempted first."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from tercet_workers.scheduling.sequence import Sequence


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
