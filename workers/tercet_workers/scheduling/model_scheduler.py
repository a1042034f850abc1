"""Decides which of a worker's models runs the next step, and whose weights are in memory.

Models wait for memory in one queue, first come first served within a priority. A model in use keeps its
memory for a quantum, so that other models' requests accumulate and are served in batches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tercet_workers.scheduling.fairness import PATIENCE_SECONDS

LEAST_QUANTUM_SECONDS = 0.25
_QUANTUM_LOADS = 4
"""A quantum lasts this many of the model's loads, so that loads take at most a fifth of the time."""
_FLEX_SHARE = 0.05
"""Flex work's share of the compute thread while other models have interactive work."""


class ModelPriority(IntEnum):
    """The most urgent work that a model has."""

    NONE = 0
    SOON = 1
    """Its sequences all wait for KV from elsewhere."""
    FLEX = 2
    INTERACTIVE = 3


@dataclass(eq=False, slots=True)
class ModelResidency:
    """One model's scheduling state: whether its weights are in memory, and its claim to the next turn."""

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
    """The quantum begins with the model's first turn."""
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
    """A model to load, and those to unload to make room for it."""

    incoming: ModelResidency
    outgoing: list[ModelResidency]


class ModelScheduler:
    """Chooses among models. `next_step` and `next_swap` change nothing; the other methods record events."""

    def __init__(self, models: Sequence[ModelResidency], budget: int) -> None:
        """Each model must fit in `budget` alone."""
        self.models = models
        self.budget = budget
        self._floor = 0.0
        self._flex_due = 0.0

    def set_priority(self, model: ModelResidency, priority: ModelPriority, now: float) -> None:
        if model.priority < ModelPriority.FLEX and model.priority != priority:
            model.waiting_since = now
        if priority > model.priority and not any(
            it.priority >= ModelPriority.FLEX for it in self.models if not it.resident
        ):
            model.quantum_end, model.promoted = math.inf, False
        model.priority, model.stalled = priority, False

    def next_step(self, now: float) -> ModelResidency | None:
        """Models with interactive work share the time evenly, however long their steps are."""
        ready = [
            it for it in self.models if it.resident and it.priority >= ModelPriority.FLEX and not it.stalled
        ]
        urgent = [it for it in ready if it.effective_priority(now) is ModelPriority.INTERACTIVE]
        flex = [it for it in ready if it not in urgent]
        if flex and (not urgent or now >= self._flex_due):
            return min(flex, key=lambda it: it.last_used)
        return min(urgent, key=lambda it: (max(it.served, self._floor), it.last_used), default=None)

    def on_turn_start(self, model: ModelResidency, now: float) -> None:
        model.waiting_since, model.quantum_end = now, min(model.quantum_end, now + model.quantum)

    def on_step_done(self, model: ModelResidency, seconds: float, now: float) -> None:
        model.last_used = now
        if model.effective_priority(now - seconds) is ModelPriority.INTERACTIVE:
            self._floor = max(model.served, self._floor)
            model.served = self._floor + seconds
        else:
            self._flex_due = now + seconds * (1 / _FLEX_SHARE - 1)

    def next_swap(self, now: float) -> WeightSwap | None:
        """Call this only while no load is under way. Idle models leave first, least recently used first."""
        if not (queue := [it for it in self.models if it.priority and not it.resident]):
            return None
        incoming = min(queue, key=lambda it: (-it.effective_priority(now), it.waiting_since))
        wanted = incoming.effective_priority(now)

        def can_be_swapped_out(model: ModelResidency) -> bool:
            own = model.effective_priority(now)
            return own < wanted or (own == wanted >= ModelPriority.FLEX and now >= model.quantum_end)

        resident = [it for it in self.models if it.resident]
        outgoing = [it for it in resident if can_be_swapped_out(it)]
        outgoing.sort(
            key=lambda it: (it.effective_priority(now), it.quantum_end if it.priority else it.last_used)
        )
        spare = self.budget - incoming.size - sum(it.size for it in resident if it not in outgoing)
        if spare < 0:
            return None
        for model in outgoing[::-1]:
            if model.size <= spare:
                spare -= model.size
                outgoing.remove(model)
        return WeightSwap(incoming, outgoing)

    def on_unloaded(self, model: ModelResidency, now: float) -> None:
        model.resident = model.promoted = False
        # Flex work may have had no turn yet, so it keeps its place in the queue.
        if model.priority is ModelPriority.INTERACTIVE:
            model.waiting_since = now

    def on_loaded(self, model: ModelResidency, seconds: float, now: float) -> None:
        model.promoted = model.effective_priority(now) > model.priority
        model.resident, model.load_seconds, model.quantum_end = True, seconds, math.inf
