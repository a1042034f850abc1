"""Keeps flex work from starving under constant interactive load."""

from tercet_workers.scheduling.sequence import Sequence

PATIENCE_SECONDS = 10.0
_PROMOTION_TOKENS = 64


class StarvationGuard:
    """Promotes a flex sequence that makes no progress to interactive, one at a time, for a few tokens."""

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
