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
    priority: ModelPriority = ModelPriority.NONE
    stalled: bool = False
    """It has work, but no step to run for now."""
    waiting_since: float = 0.0
    """When it began to wait for a turn."""
    last_used: float = 0.0
    served: float = 0.0
    """Seconds of steps, on a scale that the models with interactive work share."""
    quantum_end: float = math.inf
    """The end of its quantum, which begins with its first turn."""
    promoted: bool = False
    """It was loaded for flex work that had waited too long. That counts as interactive for the quantum."""

    @property
    def quantum(self) -> float:
        return max(LEAST_QUANTUM_SECONDS, _QUANTUM_LOADS * self.load_seconds)

    def effective_priority(self, now: float) -> ModelPriority:
        overdue = now - self.waiting_since > max(PATIENCE_SECONDS, _QUANTUM_LOADS * self.quantum)
        urgent = self.promoted and now < self.quantum_end if self.resident else overdue
        return ModelPriority.INTERACTIVE if urgent and self.priority is ModelPriority.FLEX else self.priority


class WeightSwap(NamedTuple):
    incoming: ModelResidency
    outgoing: list[ModelResidency]


class ModelScheduler:
    """`next_step` and `next_switch` change nothing. The other methods record what has happened."""

    def __init__(self, residencies: Sequence[ModelResidency], budget: int) -> None:
        """Each seat fits in `budget` alone."""
        self.residencies = residencies
        self.budget = budget
        self._floor = 0.0
        self._flex_due = 0.0

    def set_priority(self, residency: ModelResidency, priority: ModelPriority, now: float) -> None:
        if residency.priority < ModelPriority.FLEX and residency.priority != priority:
            residency.waiting_since = now
        if priority > residency.priority and not any(
            it.priority >= ModelPriority.FLEX for it in self.residencies if not it.resident
        ):
            residency.quantum_end, residency.promoted = math.inf, False
        residency.priority, residency.stalled = priority, False

    def next_step(self, now: float) -> ModelResidency | None:
        """Models with interactive work share the time evenly, however long their steps are."""
        ready = [
            it
            for it in self.residencies
            if it.resident and it.priority >= ModelPriority.FLEX and not it.stalled
        ]
        urgent = [it for it in ready if it.effective_priority(now) is ModelPriority.INTERACTIVE]
        flex = [it for it in ready if it not in urgent]
        if flex and (not urgent or now >= self._flex_due):
            return min(flex, key=lambda it: it.last_used)
        return min(urgent, key=lambda it: (max(it.served, self._floor), it.last_used), default=None)

    def on_turn_start(self, residency: ModelResidency, now: float) -> None:
        residency.waiting_since, residency.quantum_end = (
            now,
            min(residency.quantum_end, now + residency.quantum),
        )

    def on_step_done(self, residency: ModelResidency, seconds: float, now: float) -> None:
        residency.last_used = now
        if residency.effective_priority(now - seconds) is ModelPriority.INTERACTIVE:
            self._floor = max(residency.served, self._floor)
            residency.served = self._floor + seconds
        else:
            self._flex_due = now + seconds * (1 / _FLEX_SHARE - 1)

    def next_swap(self, now: float) -> WeightSwap | None:
        """Ask only while no load is under way. Idle models leave first, the least recently used of them."""
        if not (line := [it for it in self.residencies if it.priority and not it.resident]):
            return None
        incoming = min(line, key=lambda it: (-it.effective_priority(now), it.waiting_since))
        effective_priority = incoming.effective_priority(now)

        def can_be_swapped_out(residency: ModelResidency) -> bool:
            return residency.effective_priority(now) < effective_priority or (
                residency.effective_priority(now) == effective_priority >= ModelPriority.FLEX
                and now >= residency.quantum_end
            )

        resident = [it for it in self.residencies if it.resident]
        outgoing = [it for it in resident if can_be_swapped_out(it)]
        outgoing.sort(
            key=lambda it: (it.effective_priority(now), it.quantum_end if it.priority else it.last_used)
        )
        spare = self.budget - incoming.size - sum(it.size for it in resident if it not in outgoing)
        if spare < 0:
            return None
        for residency in outgoing[::-1]:
            if residency.size <= spare:
                spare -= residency.size
                outgoing.remove(residency)
        return WeightSwap(incoming, outgoing)

    def on_unloaded(self, residency: ModelResidency, now: float) -> None:
        residency.resident = residency.promoted = False
        if (
            residency.priority is ModelPriority.INTERACTIVE
        ):  # Flex work may have had no turn, and keeps its place in line.
            residency.waiting_since = now

    def on_loaded(self, residency: ModelResidency, seconds: float, now: float) -> None:
        residency.promoted = residency.effective_priority(now) > residency.priority
        residency.resident, residency.load_seconds, residency.quantum_end = True, seconds, math.inf
