"""Which of a worker's models runs the next step, and whose weights are in memory.

There is no I/O here and no clock. Models wait for memory in one line, and none is passed by a later one of
its class. A model in use keeps its memory for a quantum, so requests gather and are served in batches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tercet_workers.scheduling.starvation import PATIENCE_SECONDS

LEAST_QUANTUM_SECONDS = 0.25
_QUANTUM_LOADS = 4
"""A quantum lasts this many of the model's loads, so that loads take at most a fifth of the time."""
_FLEX_SHARE = 0.05
"""Of the compute thread, while other models have interactive work."""


class ModelPriority(IntEnum):
    NONE = 0
    SOON = 1
    """Its sequences all wait for KV from elsewhere."""
    FLEX = 2
    INTERACTIVE = 3


@dataclass(eq=False, slots=True)
class ModelResidency:
    """One model's standing."""

    size: int
    resident: bool = True
    load_seconds: float = 0.0
    need: ModelPriority = ModelPriority.NONE
    stalled: bool = False
    """It has work, but no step to run for now."""
    since: float = 0.0
    """When it began to wait for a turn."""
    used: float = 0.0
    served: float = 0.0
    """Seconds of steps, on a scale that the models with interactive work share."""
    until: float = math.inf
    """The end of its quantum, which begins with its first turn."""
    promoted: bool = False
    """It was loaded for flex work that had waited too long. That counts as interactive for the quantum."""

    @property
    def quantum(self) -> float:
        return max(LEAST_QUANTUM_SECONDS, _QUANTUM_LOADS * self.load_seconds)

    def rank(self, now: float) -> ModelPriority:
        overdue = now - self.since > max(PATIENCE_SECONDS, _QUANTUM_LOADS * self.quantum)
        urgent = self.promoted and now < self.until if self.resident else overdue
        return ModelPriority.INTERACTIVE if urgent and self.need is ModelPriority.FLEX else self.need


class WeightSwap(NamedTuple):
    coming: ModelResidency
    leaving: list[ModelResidency]


class ModelScheduler:
    """`next_step` and `next_switch` change nothing. The other methods record what has happened."""

    def __init__(self, seats: Sequence[ModelResidency], budget: int) -> None:
        """Each seat fits in `budget` alone."""
        self.seats = seats
        self.budget = budget
        self._floor = 0.0
        self._flex_due = 0.0

    def need(self, seat: ModelResidency, need: ModelPriority, now: float) -> None:
        if seat.need < ModelPriority.FLEX and seat.need != need:
            seat.since = now
        if need > seat.need and not any(
            it.need >= ModelPriority.FLEX for it in self.seats if not it.resident
        ):
            seat.until, seat.promoted = math.inf, False
        seat.need, seat.stalled = need, False

    def next_step(self, now: float) -> ModelResidency | None:
        """Models with interactive work share the time evenly, however long their steps are."""
        ready = [it for it in self.seats if it.resident and it.need >= ModelPriority.FLEX and not it.stalled]
        urgent = [it for it in ready if it.rank(now) is ModelPriority.INTERACTIVE]
        flex = [it for it in ready if it not in urgent]
        if flex and (not urgent or now >= self._flex_due):
            return min(flex, key=lambda it: it.used)
        return min(urgent, key=lambda it: (max(it.served, self._floor), it.used), default=None)

    def began(self, seat: ModelResidency, now: float) -> None:
        seat.since, seat.until = now, min(seat.until, now + seat.quantum)

    def stepped(self, seat: ModelResidency, seconds: float, now: float) -> None:
        seat.used = now
        if seat.rank(now - seconds) is ModelPriority.INTERACTIVE:
            self._floor = max(seat.served, self._floor)
            seat.served = self._floor + seconds
        else:
            self._flex_due = now + seconds * (1 / _FLEX_SHARE - 1)

    def next_switch(self, now: float) -> WeightSwap | None:
        """Ask only while no load is under way. Idle models leave first, the least recently used of them."""
        if not (line := [it for it in self.seats if it.need and not it.resident]):
            return None
        coming = min(line, key=lambda it: (-it.rank(now), it.since))
        rank = coming.rank(now)

        def gives_way(seat: ModelResidency) -> bool:
            return seat.rank(now) < rank or (
                seat.rank(now) == rank >= ModelPriority.FLEX and now >= seat.until
            )

        resident = [it for it in self.seats if it.resident]
        leaving = [it for it in resident if gives_way(it)]
        leaving.sort(key=lambda it: (it.rank(now), it.until if it.need else it.used))
        spare = self.budget - coming.size - sum(it.size for it in resident if it not in leaving)
        if spare < 0:
            return None
        for seat in leaving[::-1]:
            if seat.size <= spare:
                spare -= seat.size
                leaving.remove(seat)
        return WeightSwap(coming, leaving)

    def left(self, seat: ModelResidency, now: float) -> None:
        seat.resident = seat.promoted = False
        if (
            seat.need is ModelPriority.INTERACTIVE
        ):  # Flex work may have had no turn, and keeps its place in line.
            seat.since = now

    def loaded(self, seat: ModelResidency, seconds: float, now: float) -> None:
        seat.promoted = seat.rank(now) > seat.need
        seat.resident, seat.load_seconds, seat.until = True, seconds, math.inf
