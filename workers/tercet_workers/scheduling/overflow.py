"""KV overflow: running a flex sequence that is longer than the hot tier. `engine/overflow.py` does the I/O.

The sequence's full pages live in the lower tiers. It holds a few hot pages, in two parts. New positions go
into a ring of whole pages. The other pages are a window: before each layer runs, it is loaded with that one
layer of every full page. So one hot page stands in for as many pages as the model has layers.
The back end interface calls this folding.
"""

from typing import NamedTuple

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row
from tercet_workers.scheduling.budget import StepBudget
from tercet_workers.scheduling.cost import StepWork
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus

_MAX_RING_PAGES = 8


class OverflowLayout(NamedTuple):
    """How an overflowing sequence divides its hot pages into ring and window."""

    hot_pages: int
    layers: int

    @property
    def ring(self) -> int:
        return max(1, min(_MAX_RING_PAGES, self.hot_pages // 4))

    @property
    def max_tokens(self) -> int:
        return (self.hot_pages - self.ring) * self.layers * PAGE_TOKENS

    def pages_for(self, sequence: Sequence) -> int:
        longest = sequence.prompt_length + sequence.max_tokens
        return self.ring + -(-longest // (PAGE_TOKENS * self.layers))

    def page_table(self, sequence: Sequence) -> list[int]:
        """The page table for the sequence's next step."""
        full, ring, window = sequence.computed // PAGE_TOKENS, self.ring, sequence.pages[self.ring :]
        return [
            *(window[number // self.layers] for number in range(full)),
            *(sequence.pages[number % ring] for number in range(full, full + ring)),
        ]


class OverflowPlanner:
    """Decides when the overflowing sequence runs, and what. Only one is admitted at a time."""

    def __init__(self, layout: OverflowLayout) -> None:
        self.layout = layout
        self.sequence: Sequence | None = None
        self._step_began = self._step_seconds = 0.0

    @property
    def runnable(self) -> bool:
        return self.sequence is not None and self.sequence.status is SequenceStatus.RUNNING

    def applies_to(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) > self.layout.hot_pages * PAGE_TOKENS

    def can_admit(self, sequence: Sequence) -> bool:
        return not (self.sequence and self.applies_to(sequence))

    def admit(self, sequence: Sequence) -> None:
        self.sequence, sequence.overflows = sequence, True

    def release(self, sequence: Sequence) -> None:
        if sequence is self.sequence:
            self.sequence, sequence.overflows = None, False

    def is_due(self, budget: StepBudget, streams: list[Sequence], only_streams: bool, now: float) -> bool:
        """Whether it goes before other work. It gets half of the time, if the streams can spare that."""
        if not (self.sequence and self.runnable) or now < self._step_began + 2 * self._step_seconds:
            return False
        return not self.sequence.preemptible or (
            only_streams and budget.can_wait(streams, self._step_seconds, now)
        )

    def plan_step(
        self, budget: StepBudget, step_tokens: int, samples: int, now: float
    ) -> dict[Sequence, Row]:
        """A step of that sequence alone. It adds at most what fits in the ring."""
        sequence, self._step_began = self.sequence, now
        assert sequence
        room = min(self.layout.ring * PAGE_TOKENS - sequence.computed % PAGE_TOKENS, step_tokens)
        count = budget.flex_budget([], StepWork(), room, samples, now).take(sequence)
        row = sequence.next_row(max(count, min(room, sequence.row_limit(samples), PAGE_TOKENS)))
        row.pages, row.folded = self.layout.page_table(sequence), sequence.computed // PAGE_TOKENS
        return {sequence: row}

    def on_step_done(self, now: float) -> None:
        self._step_seconds = now - self._step_began
