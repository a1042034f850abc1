"""Decides how much a step holds, from what steps have cost here: streams, prompt tokens and drafts.

Times are relative to a TPOT target or to a step of the streams alone, so none is fitted to one machine.
"""

import heapq
import math
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import islice, repeat
from operator import itemgetter

from tercet_core.settings.process import Profile
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.scheduling.cost import StepCost, StepWork
from tercet_workers.scheduling.ngram import AcceptanceRate, NgramProposer
from tercet_workers.scheduling.sequence import Sequence

TPOT_AIM = 0.95
"""The share of a TPOT target that the worker uses. The rest is for the way to the gateway."""
_BATCH_SHARE = 0.8
"""The share of the target for a step of the streams alone. The rest is for prompts and noise."""
_MISSED_TARGET_FACTOR = 1.5
"""If one stream alone misses the target, a batch may take this much longer than one stream."""
_GROWTH_TOKENS = 128
"""Admission counts a sequence as this much longer, since it soon will be."""

_MIN_DELAY = 0.15
_SMALL_DELAY = 0.5
_MISSED_TARGET_DELAY = 3
"""How much prompts may lengthen a step of the streams alone, as a share of that step."""
_LONGEST_GAP = 2
"""The longest step in TPOT targets, however far ahead the streams are."""
_CATCH_UP_TOKENS = 32
"""Under `throughput`, a stream whose steps beat its target may fall behind for a prompt, by half of the time
that it will save over this many tokens."""
_TAIL_STEPS = 4
"""After a handoff, the rest of a prompt may be spread over this many steps, to keep them short."""
_PROMPT_STEP_SECONDS = 0.5
_PROMPT_STEP_FACTOR = 16
"""A step of prompts alone may take these seconds, or this many one-token steps if that is longer. Pages and
first tokens wait for its end, but a much shorter step would be mostly fixed cost."""

_FLEX_DELAY = 0.1
"""What flex work may add to a step of streams that have no time to spare."""
_FLEX_STEP_SECONDS = 0.1
_FLEX_STEP_FACTOR = 4
"""A step of flex work alone is short, because an interactive request may be arriving."""

_LEARNING_STRIDE = 4
"""Under `throughput`, steps of streams alone decide little, so most are not worth learning from."""

_LONGEST_DRAFT = 32
_LEAST_GAIN = 1.03
_DRAFTING_STEPS = 24
"""After this many steps with drafts comes one without, so that the cost of a plain step stays measured."""
_SEQUENCE_TRIES = 50
_WORKER_TRIES = 200
"""How many proposed tokens a sequence's acceptance rate remembers, and how many the worker's does."""


Draft = tuple[Sequence, "array[int]"]


class PromptBudget:
    """Hands out one step's prompt tokens. The first prompt always gets some; one cut short is the last."""

    def __init__(
        self, cost: StepCost, work: StepWork, room: int, samples: int, preferred: float, longest: float
    ) -> None:
        """The step may take `longest` seconds, but a handoff's tail stays near `preferred`."""
        self._cost = cost
        self._work = work
        self._room = room
        self._samples = samples
        self._preferred = preferred
        self._longest = longest
        self._least = 1

    @property
    def open(self) -> bool:
        return self._room > 0 and self._samples > 0

    def take(self, prompt: Sequence) -> int:
        """Spend tokens on a prompt, and return how many."""
        start, most = prompt.computed, min(prompt.row_limit(self._samples), self._room)
        if not (most and self.open):
            return 0

        def work(count: int) -> StepWork:
            return self._work.with_prompt(start, count, prompt.scores_in(count))

        def fitting(seconds: float, most: int) -> int:
            return bisect_right(range(1, most + 1), seconds, key=lambda n: self._cost.seconds(work(n)))

        part = min(most, math.ceil(prompt.handoff_tail / _TAIL_STEPS)) if prompt.handoff_tail else most
        count = max(self._least, fitting(self._preferred, most), fitting(self._longest, part))
        if 2 * PAGE_TOKENS <= count < prompt.row_tokens:
            count -= (start + count) % PAGE_TOKENS  # Only full pages can be sent or shared.
        self._work = work(count)
        self._room = self._room - count if count == prompt.row_tokens else 0
        self._samples -= max(1, prompt.scores_in(count))
        self._least = 0
        return count


class FlexBudget:
    """Hands out what flex work may add to one step. The first sequence cut short is the last."""

    def __init__(self, cost: StepCost, work: StepWork, room: int, samples: int, longest: float) -> None:
        self._cost = cost
        self._work = work
        self._room = room
        self._samples = samples
        self._longest = longest

    @property
    def open(self) -> bool:
        return self._room > 0 and self._samples > 0

    def take(self, sequence: Sequence) -> int:
        if not self.open:
            return 0

        def work(count: int) -> StepWork:
            if sequence.decoding:
                return self._work.with_stream(len(sequence.tokens))
            return self._work.with_prompt(sequence.computed, count, sequence.scores_in(count))

        counts = range(1, min(sequence.row_limit(self._samples), self._room) + 1)
        count = bisect_right(counts, self._longest, key=lambda n: self._cost.seconds(work(n)))
        count = max(count, not self._work.tokens)
        self._work = work(count)
        self._room = self._room - count if count == sequence.row_tokens else 0
        self._samples -= max(1, sequence.scores_in(count))
        return count


class StepBudget:
    """Sizes one model's steps so that streams keep their TPOT targets, under the role's profile."""

    def __init__(self, profile: Profile, token_seconds: float) -> None:
        self._for_speed = profile == "speed"
        self._cost = StepCost(token_seconds)
        self._acceptance = AcceptanceRate(_WORKER_TRIES)
        self._largest_batch = 0
        self._steps = 0
        self._drafting_steps = 0

    def learn(self, work: StepWork, streams: int, seconds: float) -> None:
        """Learn from a finished step, in which `streams` rows gave tokens."""
        self._steps += 1
        if self._for_speed or work.ragged or self._steps % _LEARNING_STRIDE == 0:
            self._cost.learn(work, seconds)
        self._largest_batch = max(self._largest_batch, streams)

    def admits(self, active: list[Sequence], newcomer: Sequence, now: float) -> bool:
        count = len(active) + 1
        return self.batch_limit([*active, newcomer], count, now) == count

    def batch_limit(self, sequences: list[Sequence], most: int, now: float) -> int:
        """How many sequences like these may run together: from 1 to `most`."""
        if not self._for_speed:
            return most
        if not sequences:
            return 1
        target = min(sequence.tpot_seconds for sequence in sequences)
        total = sum(len(it.tokens) + min(it.tokens_left, _GROWTH_TOKENS) for it in sequences)
        length = total // len(sequences)

        def seconds(count: int) -> float:
            return self._cost.seconds(StepWork.streams(count, count * length))

        alone = seconds(1)
        longest = _BATCH_SHARE * target if alone <= target else _MISSED_TARGET_FACTOR * alone
        most = min(most, self._largest_batch * 3 // 2 + 1)  # Beyond that, the cost is only a guess.
        streams = [it for it in sequences if it.token_deadline]
        if streams and alone <= target and _slack(streams, now) < seconds(len(streams)):
            most = min(most, len(streams))  # Whatever was predicted, some are behind.
        return max(1, bisect_right(range(1, most + 1), longest, key=seconds))

    def prompt_budget(self, streams: list[Sequence], room: int, samples: int, now: float) -> PromptBudget:
        """The step has `room` for that many prompt tokens, and for that many more `samples`."""
        work, alone = _work_of(streams), self._cost.seconds(StepWork.streams(1, 1))
        if not streams:
            longest = max(_PROMPT_STEP_SECONDS, _PROMPT_STEP_FACTOR * alone)
            return PromptBudget(self._cost, work, room, samples, longest, longest)
        plain, shared = self._cost.seconds(work), self._cost.seconds(work._replace(ragged=True))
        preferred = shared * (1 + _SMALL_DELAY)
        if (alone if self._for_speed else plain) > max(it.tpot_seconds for it in streams):
            longest = shared * (1 + _MISSED_TARGET_DELAY)
        elif self._for_speed:
            longest = max(_slack(streams, now), shared * (1 + _MIN_DELAY))
        else:
            longest = max(_slack(streams, now, later_steps=plain), preferred)
        return PromptBudget(self._cost, work, room, samples, min(preferred, longest), longest)

    def flex_budget(
        self, streams: list[Sequence], work: StepWork, room: int, samples: int, now: float
    ) -> FlexBudget:
        """The step has the `work` of the streams so far, and `room` for that many more tokens."""
        if streams:
            spare = min(_BATCH_SHARE * min(it.tpot_seconds for it in streams), _slack(streams, now))
            longest = max(spare, self._cost.seconds(work) * (1 + _FLEX_DELAY))
        else:
            longest = max(_FLEX_STEP_SECONDS, _FLEX_STEP_FACTOR * self._cost.seconds(StepWork.streams(1, 1)))
        return FlexBudget(self._cost, work, room, samples, longest)

    def can_wait(self, streams: list[Sequence], seconds: float, now: float) -> bool:
        """Whether the streams keep their targets if their next step begins that much later."""
        return not streams or seconds + self._cost.seconds(_work_of(streams)) <= _slack(streams, now)

    def prompt_seconds(self, start: int, count: int) -> float:
        return self._cost.seconds(StepWork().with_prompt(start, count))

    def drafts(self, streams: list[Sequence], room: int, now: float) -> list[Draft]:
        """The drafts that promise the most tokens a second, with at most `room` tokens in all."""
        chosen = self._best_drafts(streams, room, now) if self._for_speed else []
        self._drafting_steps = (self._drafting_steps + 1) % _DRAFTING_STEPS if chosen else 0
        return chosen if self._drafting_steps else []

    def _best_drafts(self, streams: list[Sequence], room: int, now: float) -> list[Draft]:
        if not (candidates := [*filter(None, map(self._draft_chances, streams))]):
            return []
        work, expected = _work_of(streams), float(len(streams))
        plain = self._cost.seconds(work)
        # One stream's draft delays the others.
        longest = max(_slack(streams, now), plain * (1 + _MIN_DELAY)) if len(streams) > 1 else math.inf
        taken: list[Sequence] = []
        best, best_count = 0.0, 0
        for chance, stream in islice(heapq.merge(*candidates, key=itemgetter(0), reverse=True), room):
            work = work.with_draft_token(len(stream.tokens))
            expected += chance
            seconds = self._cost.seconds(work)
            if seconds > longest or expected / seconds * _LEAST_GAIN < best:
                break
            taken.append(stream)
            if expected / seconds > best:
                best, best_count = expected / seconds, len(taken)
        if best < _LEAST_GAIN * len(streams) / plain:
            return []
        lengths = Counter(taken[:best_count])
        return [(it, it.proposer.draft(length)) for it, length in lengths.items() if it.proposer]

    def _draft_chances(self, stream: Sequence) -> Iterator[tuple[float, Sequence]] | None:
        """For each token that the stream could draft, the chance that it is accepted."""
        if stream.proposer is None:
            stream.proposer = NgramProposer(stream.tokens, AcceptanceRate(_SEQUENCE_TRIES, self._acceptance))
        if not stream.proposer.follow():
            return None
        longest = min(_LONGEST_DRAFT, stream.tokens_left - 1)
        return zip(stream.proposer.chances(), repeat(stream, longest), strict=False)


def _work_of(streams: list[Sequence]) -> StepWork:
    return StepWork.streams(len(streams), sum(len(stream.tokens) for stream in streams))


def _slack(streams: list[Sequence], now: float, later_steps: float = math.inf) -> float:
    """The longest step that keeps every stream's target. Quick `later_steps` can make up for it."""

    def of(stream: Sequence) -> float:
        target = stream.tpot_seconds
        saved = max(0, TPOT_AIM * target - later_steps) * min(stream.tokens_left - 1, _CATCH_UP_TOKENS)
        left = stream.token_deadline - now if stream.token_deadline else target
        return min(left + saved / 2, _LONGEST_GAP * target)

    return min(map(of, streams))
