"""Decides what runs in each step: continuous batching, chunked prompts, prefix reuse, drafts and parking.

There is no I/O here and no clock. Pages are given out only by `schedule`, which is never called while a step
runs. So a sequence may be removed at any moment: what the step still writes lands in pages that nobody has.
How much a step should hold is for the pacer to say. No choice of its can change a sequence's tokens.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tercet_core.models.grammar import GrammarError
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampled
from tercet_workers.scheduling.admission import AdmissionChanges, SequenceAdmission
from tercet_workers.scheduling.budget import TPOT_AIM, StepBudget
from tercet_workers.scheduling.cost import StepWork
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus


class SchedulerLimits(NamedTuple):
    sequences: int
    """How many may hold pages at once, and how many samples a step may have. At most `step_tokens`."""
    step_tokens: int


@dataclass(slots=True)
class SchedulerOutput(AdmissionChanges):
    rows: dict[Sequence, Row] = field(default_factory=dict)
    folded: bool = False
    """Its one row is a folded sequence's."""


class Scheduler:
    def __init__(self, admission: SequenceAdmission, limits: SchedulerLimits, budget: StepBudget) -> None:
        self.admission = admission
        self._limits = limits
        self._budget = budget
        self._fold_began = self._fold_seconds = 0.0

    def schedule(self, now: float) -> SchedulerOutput:
        """Streams get their next token. Prompts share what is left, or else drafts and then flex work do."""
        step, admission = SchedulerOutput(), self.admission
        admission.begin(step, now)
        running = admission.runnable(preemptible=False)
        streams = [sequence for sequence in running if sequence.decoding]
        for sequence in streams:
            self._add_row(step, sequence, 1)
        prompts = [sequence for sequence in running if sequence not in step.rows]
        if prompts or admission.waiting:
            self._add_prompts(step, streams, prompts, now)
        only_streams = len(step.rows) == len(streams)
        if (folded := admission.folded) and self._is_turn_of(folded, streams, only_streams, now):
            return self._fold(step, folded, now)
        if only_streams:
            if streams:
                self._add_drafts(step, streams, now)
            if admission.has_flex:
                self._add_flex(step, streams, now)
        if not step.rows and (folded := admission.folded) and folded.status is SequenceStatus.RUNNING:
            return self._fold(step, folded, now)
        return step

    def admit_ahead(self, now: float) -> AdmissionChanges:
        """While the weights are away, admit those whose KV can be on its way meanwhile."""
        changes, admission = AdmissionChanges(), self.admission
        while (head := admission.next(preemptible=False)) and self._budget.admits(
            admission.interactive, head, now
        ):
            if not admission.admit(changes, head, can_run=False):
                break
        while not admission.waiting and not changes.preempted and (head := admission.next(preemptible=True)):
            if not admission.admit(changes, head, can_run=False):
                break
        return changes

    def record(self, sequence: Sequence, row: Row, samples: list[Sampled], now: float) -> list[Sampled]:
        """Take in the result of a running sequence's row. Returns the samples that became its tokens."""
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
        if sequence.folded:
            self._fold_seconds = now - self._fold_began
        self.admission.computed(sequence, row.end - len(samples) + kept, now)
        if status is not SequenceStatus.RUNNING:
            self.admission.remove(sequence, status)
        elif kept:
            if not sequence.preemptible:
                sequence.token_deadline = (
                    sequence.token_deadline or now
                ) + kept * TPOT_AIM * sequence.tpot_seconds
            if kept < len(samples):
                self.admission.trim(sequence)
        return samples[:kept]

    def _add_prompts(
        self, step: SchedulerOutput, streams: list[Sequence], prompts: list[Sequence], now: float
    ) -> None:
        share = self._budget.prompt_budget(streams, self._limits.step_tokens - len(streams), now)
        for sequence in prompts:
            self._add_row(step, sequence, share.take(sequence))
        admission = self.admission
        while (head := admission.next(preemptible=False)) and self._budget.admits(
            admission.interactive, head, now
        ):
            if not admission.admit(step, head, can_run=share.open):
                break
            if head.runnable:
                self._add_row(step, head, share.take(head))

    def _add_flex(self, step: SchedulerOutput, streams: list[Sequence], now: float) -> None:
        work, admission = StepWork.of(step.rows.values()), self.admission
        room, samples = self._limits.step_tokens - work.tokens, self._limits.sequences - work.samples
        share = self._budget.flex_budget(streams, work, room, samples, now)
        running = admission.runnable(preemptible=True)
        for sequence in sorted(running, key=lambda it: (it.progress_time, not it.decoding)):
            self._add_row(step, sequence, share.take(sequence))
        while not admission.waiting and not step.preempted and (head := admission.next(preemptible=True)):
            if not admission.admit(step, head, can_run=share.open):
                break
            if head.runnable:
                self._add_row(step, head, share.take(head))

    def _add_drafts(self, step: SchedulerOutput, streams: list[Sequence], now: float) -> None:
        """A draft takes only pages that are spare, and `record` gives back those that it did not fill."""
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

    def _is_turn_of(self, folded: Sequence, streams: list[Sequence], only_streams: bool, now: float) -> bool:
        """A folded sequence needs steps of its own. It gets half of the time, if the streams can spare it."""
        if folded.status is not SequenceStatus.RUNNING or now < self._fold_began + 2 * self._fold_seconds:
            return False
        return not folded.preemptible or (
            only_streams and self._budget.can_wait(streams, self._fold_seconds, now)
        )

    def _fold(self, step: SchedulerOutput, sequence: Sequence, now: float) -> SchedulerOutput:
        folding = self.admission.folding
        assert folding
        room = min(folding.room(sequence), self._limits.step_tokens)
        count = self._budget.flex_budget([], StepWork(), room, 1, now).take(sequence)
        step.rows.clear()
        self._add_row(step, sequence, max(count, min(room, sequence.pending, PAGE_TOKENS)))
        row = step.rows[sequence]
        row.pages, row.folded = folding.table(sequence), sequence.computed // PAGE_TOKENS
        step.folded, self._fold_began = True, now
        return step

    def _add_row(self, step: SchedulerOutput, sequence: Sequence, count: int) -> None:
        if count:
            samples = sequence.generates and count == sequence.pending
            step.rows[sequence] = Row(
                tokens=sequence.tokens,
                start=sequence.computed,
                end=sequence.computed + count,
                pages=sequence.pages,
                samples=int(samples),
                sampling=sequence.sampling,
                prompt_length=sequence.prompt_length,
                masks=[sequence.grammar.mask] if samples and sequence.grammar else (),
            )
