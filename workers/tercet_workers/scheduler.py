"""Decides what runs in each step: continuous batching, chunked prompts, prefix reuse, drafts and preemption.

There is no I/O here and no clock. Pages are given out only by `schedule`, which is never called while a step
runs. So a sequence may be removed at any moment: what the step still writes lands in pages that nobody has.
How much a step should hold is for the pacer to say. No choice of its can change a sequence's tokens.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampled
from tercet_workers.pacing import TPOT_AIM, Pacer
from tercet_workers.pages import PagePool
from tercet_workers.sequence import Sequence, Stage


class Limits(NamedTuple):
    sequences: int
    """How many may hold pages at once, and how many samples a step may have. At most `step_tokens`."""
    step_tokens: int


@dataclass(slots=True)
class Step:
    rows: dict[Sequence, Row] = field(default_factory=dict)
    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(self, pages: int, limits: Limits, pacer: Pacer) -> None:
        self.pool = PagePool(pages)
        self.waiting: deque[Sequence] = deque()
        self.active: list[Sequence] = []  # Oldest first.
        self._limits = limits
        self._pacer = pacer

    @property
    def steady(self) -> bool:
        """The next step will admit nobody and preempt nobody."""
        return not self.waiting and self.pool.available >= len(self.active)

    def add(self, sequence: Sequence) -> None:
        """At its longest, the sequence must fit in the pool alone."""
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Safe in any stage, and more than once."""
        if sequence.stage is Stage.WAITING:
            self.waiting.remove(sequence)
            sequence.stage = Stage.REMOVED
        elif sequence.stage in (Stage.RECEIVING, Stage.RUNNING):
            self._deactivate(sequence, Stage.REMOVED)

    def schedule(self, now: float) -> Step:
        """Streams get their next token. Prompts share what is left in order of arrival, or else drafts do."""
        step = Step()
        self._grow(step)
        running = [sequence for sequence in self.active if sequence.stage is Stage.RUNNING]
        streams = [sequence for sequence in running if sequence.decoding]
        for sequence in streams:
            self._add_row(step, sequence, 1)
        prompts = [sequence for sequence in running if sequence not in step.rows and sequence.pending]
        if prompts or self.waiting:
            self._add_prompts(step, streams, prompts, now)
        if streams and len(step.rows) == len(streams):
            self._add_drafts(step, streams, now)
        return step

    def record(self, sequence: Sequence, row: Row, samples: list[Sampled], now: float) -> list[Sampled]:
        """Take in the result of a running sequence's row. Returns the samples that became its tokens."""
        tokens, stage, kept = sequence.tokens, Stage.RUNNING, 0
        for sample in samples:
            tokens.append(sample.token)
            kept += 1
            if sample.token in sequence.stop_tokens:
                stage = Stage.STOPPED
            elif not sequence.tokens_left:
                stage = Stage.EXHAUSTED
            elif kept < len(samples) and sample.token == row.tokens[len(tokens) - 1]:
                continue  # The draft was right, so the next sample follows the true tokens too.
            break
        self._advance(sequence, row.end - len(samples) + kept)
        if stage is not Stage.RUNNING:
            self._deactivate(sequence, stage)
        elif kept:
            sequence.due = (sequence.due or now) + kept * TPOT_AIM * sequence.tpot_seconds
            if kept < len(samples) and (unused := sequence.missing_pages) < 0:
                self.pool.release(sequence.pages[unused:])
                sequence.pages = sequence.pages[:unused]
        return samples[:kept]

    def page_arrived(self, sequence: Sequence) -> None:
        """The next page of a receiving sequence has been verified and written."""
        self._advance(sequence, sequence.computed + PAGE_TOKENS)

    def handoff_ended(self, sequence: Sequence) -> None:
        """Whatever has not arrived is computed here."""
        sequence.stage = Stage.RUNNING
        sequence.wants_handoff = False
        sequence.tail = sequence.pending

    def check(self) -> None:
        self.pool.check(page for sequence in self.active for page in sequence.pages)

    def _grow(self, step: Step) -> None:
        """Give a page to each stream that has filled its last. Reservations, then the newest, give way."""
        for sequence in [sequence for sequence in self.active if sequence.missing_pages]:
            while sequence.stage is Stage.RUNNING and not self.pool.available:
                receiving = [other for other in self.active if other.stage is Stage.RECEIVING]
                victim = (receiving or self.active)[-1]
                self._deactivate(victim, Stage.WAITING)
                self.waiting.appendleft(victim)
                step.preempted.append(victim)
            if sequence.stage is Stage.RUNNING:
                sequence.pages.append(self.pool.allocate())

    def _admit(self, now: float) -> bool:
        """Reserve pages for the first in line, if that leaves every stream room for one more page."""
        sequence = self.waiting[0]
        if len(self.active) >= self._limits.sequences or not self._pacer.admits(self.active, sequence, now):
            return False
        found = self.pool.find(sequence.keys(sequence.reusable_pages))
        fresh = sequence.missing_pages - len(found)
        headroom = sum(other.generates for other in self.active)
        if fresh + self.pool.cost(found) + headroom > self.pool.available:
            return False
        self.pool.hold(found)
        sequence.pages = found + [self.pool.allocate() for _ in range(fresh)]
        sequence.computed = len(found) * PAGE_TOKENS
        sequence.wants_handoff &= len(found) < sequence.reusable_pages
        sequence.stage = Stage.RECEIVING if sequence.wants_handoff else Stage.RUNNING
        self.active.append(sequence)
        return True

    def _add_prompts(self, step: Step, streams: list[Sequence], prompts: list[Sequence], now: float) -> None:
        share = self._pacer.prompt_share(streams, self._limits.step_tokens - len(streams), now)
        for sequence in prompts:
            self._add_row(step, sequence, share.take(sequence))
        # A prompt that cannot run yet stays out, since the one before it may be computing its prefix.
        while self.waiting and (share.open or self.waiting[0].wants_handoff) and self._admit(now):
            sequence = self.waiting.popleft()
            step.admitted.append(sequence)
            if sequence.stage is Stage.RUNNING and sequence.pending:
                self._add_row(step, sequence, share.take(sequence))

    def _add_drafts(self, step: Step, streams: list[Sequence], now: float) -> None:
        """A draft takes only pages that are spare, and `record` gives back those that it did not fill."""
        for sequence, draft in self._pacer.drafts(streams, self._limits.sequences - len(streams), now):
            row, spare = step.rows[sequence], max(0, self.pool.available - len(self.active) + 1)
            draft = draft[: (len(sequence.pages) + spare) * PAGE_TOKENS - row.end]
            row.tokens = sequence.tokens + draft
            row.end += len(draft)
            row.samples += len(draft)
            while len(sequence.pages) * PAGE_TOKENS < row.end:
                sequence.pages.append(self.pool.allocate())

    def _add_row(self, step: Step, sequence: Sequence, count: int) -> None:
        if count:
            step.rows[sequence] = Row(
                tokens=sequence.tokens,
                start=sequence.computed,
                end=sequence.computed + count,
                pages=sequence.pages,
                samples=int(sequence.generates and count == sequence.pending),
                sampling=sequence.sampling,
                prompt_length=sequence.prompt_length,
            )

    def _advance(self, sequence: Sequence, computed: int) -> None:
        start, stop = sequence.computed // PAGE_TOKENS, computed // PAGE_TOKENS
        sequence.computed = computed
        if start < stop:
            for page, key in zip(sequence.pages[start:stop], sequence.keys(stop, start), strict=True):
                self.pool.name(page, key)

    def _deactivate(self, sequence: Sequence, stage: Stage) -> None:
        self.active.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []  # A new list: a step may still be reading the old one.
        sequence.computed = sequence.tail = 0
        sequence.due = 0.0
        sequence.stage = stage
