"""Decides what runs in each step: continuous batching, chunked prompts, drafts and flex work.

Only the scheduler allocates pages, and it is never called while a step runs. So a sequence may be removed at
any moment: what the step still writes lands in pages that nobody holds. `StepBudget` decides how much a step
holds, and none of its choices can change a sequence's tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet_core.models.grammar import GrammarError
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampled
from tercet_workers.scheduling.admission import AdmissionChanges, SequenceAdmission
from tercet_workers.scheduling.budget import TPOT_AIM, FlexBudget, PromptBudget, StepBudget
from tercet_workers.scheduling.cost import StepWork
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus


class SchedulerLimits(NamedTuple):
    """The most that the back end can run in one step."""

    sequences: int
    """How many may hold pages at once, and how many samples a step may have. At most `step_tokens`."""
    step_tokens: int


@dataclass(slots=True)
class SchedulerOutput(AdmissionChanges):
    """One step: a row for each sequence that runs, and the admissions and preemptions made for it."""

    rows: dict[Sequence, Row] = field(default_factory=dict)
    overflow: bool = False
    """Its only row is that of the overflowing sequence."""


class Scheduler:
    """Builds one model's steps and records their results. A stream is an interactive sequence in decode."""

    def __init__(self, admission: SequenceAdmission, limits: SchedulerLimits, budget: StepBudget) -> None:
        self.admission = admission
        self._limits = limits
        self._budget = budget

    def schedule(self, now: float) -> SchedulerOutput:
        """Streams get their next token. Prompts share what is left, or else drafts and then flex work do."""
        step, admission, overflow = SchedulerOutput(), self.admission, self.admission.overflow
        admission.begin_step(step, now)
        running = admission.runnable(preemptible=False)
        streams = [sequence for sequence in running if sequence.decoding]
        step.rows = {sequence: sequence.next_row(1) for sequence in streams}
        prompts = [sequence for sequence in running if sequence not in step.rows]
        samples, tokens = self._limits
        if prompts or admission.waiting:
            budget = self._budget.prompt_budget(streams, tokens - len(streams), samples - len(streams), now)
            self._fill(step, budget, prompts, self._interactive_candidates(now))
        only_streams = len(step.rows) == len(streams)
        overflow_due = overflow.is_due(self._budget, streams, only_streams, now)
        if only_streams and not overflow_due:
            if streams:
                self._add_drafts(step, streams, now)
            if admission.flex_count:
                self._add_flex(step, streams, now)
        if overflow_due or (not step.rows and overflow.runnable):
            step.rows, step.overflow = overflow.plan_step(self._budget, tokens, samples, now), True
        return step

    def admit_ahead(self, now: float) -> AdmissionChanges:
        """While the weights are not in memory, admit the sequences that can load their KV meanwhile."""
        changes = AdmissionChanges()
        for candidates in (self._interactive_candidates(now), self._flex_candidates(changes)):
            for sequence in candidates:
                if not self.admission.admit(changes, sequence, can_run=False):
                    break
        return changes

    def record(self, sequence: Sequence, row: Row, samples: list[Sampled], now: float) -> list[Sampled]:
        """Apply the result of a running sequence's row. Returns the samples that became its tokens.

        Those of a row that scores the prompt are all returned.
        """
        if sequence.scoring:
            sequence.scoring.position += len(samples)
            if sequence.scoring.position == sequence.prompt_length - 1:
                sequence.scoring = None
            self._on_computed(sequence, row.end, now)
            return samples
        tokens, status, kept = sequence.tokens, SequenceStatus.RUNNING, 0
        for sample in samples:
            tokens.append(sample.token)
            kept += 1
            if sample.token in sequence.stop_tokens:
                status = SequenceStatus.FINISHED_STOP
            elif not sequence.tokens_left:
                status = SequenceStatus.FINISHED_LENGTH
            elif kept < len(samples) and sample.token == row.tokens[len(tokens) - 1]:
                continue  # The draft was right, so the next sample follows the true tokens too.
            break
        if kept and sequence.grammar and status is SequenceStatus.RUNNING:
            try:
                sequence.grammar.accept_tokens(tokens[-kept:])
            except GrammarError as error:
                status, sequence.grammar_error = SequenceStatus.FINISHED_GRAMMAR_ERROR, str(error)
        self._on_computed(sequence, row.end - len(samples) + kept, now)
        if status is not SequenceStatus.RUNNING:
            self.admission.remove(sequence, status)
        elif kept:
            if not sequence.preemptible:
                earned = kept * TPOT_AIM * sequence.tpot_seconds
                sequence.token_deadline = (sequence.token_deadline or now) + earned
            if kept < len(samples):
                self.admission.trim(sequence)
        return samples[:kept]

    def _on_computed(self, sequence: Sequence, end: int, now: float) -> None:
        if sequence.overflows:
            self.admission.overflow.on_step_done(now)
        self.admission.on_computed(sequence, end, now)

    def _add_flex(self, step: SchedulerOutput, streams: list[Sequence], now: float) -> None:
        work = StepWork.of(step.rows.values())
        room, samples = self._limits.step_tokens - work.tokens, self._limits.sequences - work.samples
        budget = self._budget.flex_budget(streams, work, room, samples, now)
        running = self.admission.runnable(preemptible=True)
        running.sort(key=lambda it: (it.progress_time, not it.decoding))
        self._fill(step, budget, running, self._flex_candidates(step))

    def _fill(
        self,
        step: SchedulerOutput,
        budget: PromptBudget | FlexBudget,
        running: list[Sequence],
        candidates: Iterator[Sequence],
    ) -> None:
        """Spend the budget on the running sequences, and then on as many candidates as can be admitted."""
        for sequence in running:
            if count := budget.take(sequence):
                step.rows[sequence] = sequence.next_row(count)
        for sequence in candidates:
            if not self.admission.admit(step, sequence, can_run=budget.open):
                break
            if sequence.runnable and (count := budget.take(sequence)):
                step.rows[sequence] = sequence.next_row(count)

    def _interactive_candidates(self, now: float) -> Iterator[Sequence]:
        """The head of the queue, again after each admission, while the batch may grow."""
        admission, budget = self.admission, self._budget
        while (head := admission.next(preemptible=False)) and budget.admits(admission.interactive, head, now):
            yield head

    def _flex_candidates(self, changes: AdmissionChanges) -> Iterator[Sequence]:
        """The same for flex work, while no interactive work waits and nothing has just been preempted."""
        admission = self.admission
        while not (admission.waiting or changes.preempted) and (head := admission.next(preemptible=True)):
            yield head

    def _add_drafts(self, step: SchedulerOutput, streams: list[Sequence], now: float) -> None:
        """A draft takes only spare pages, and `record` frees those that it did not fill."""
        pool = self.admission.pool
        for sequence, draft in self._budget.drafts(streams, self._limits.sequences - len(streams), now):
            row, spare = step.rows[sequence], max(0, pool.ready - len(self.admission.active) + 1)
            draft = draft[: (len(sequence.pages) + spare) * PAGE_TOKENS - row.end]
            if sequence.grammar:
                masks = sequence.grammar.draft_masks(draft)
                draft, row.masks = draft[: len(masks)], [*row.masks, *masks]
            row.tokens = sequence.tokens + draft
            row.end += len(draft)
            row.samples += len(draft)
            while len(sequence.pages) * PAGE_TOKENS < row.end:
                sequence.pages.append(pool.allocate())
