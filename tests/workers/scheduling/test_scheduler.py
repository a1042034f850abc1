"""The scheduler against a model of memory, where each slot remembers the prefix it was computed for.

The model's next token is a hash of that prefix, and the budget's choices are arbitrary.
"""

import random
import zlib
from array import array

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.scheduling import check_pages, scheduler_of
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Sampled, Sampling
from tercet_workers.scheduling.budget import PromptBudget
from tercet_workers.scheduling.cost import StepCost, StepWork
from tercet_workers.scheduling.prompt_scores import PromptScoring
from tercet_workers.scheduling.scheduler import SchedulerLimits
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus

PAGES = 8
LIMITS = SchedulerLimits(sequences=4, step_tokens=48)
SHARED_TOKENS = 20
LIVE = (SequenceStatus.WAITING, SequenceStatus.WAITING_FOR_KV, SequenceStatus.RUNNING)


class Plain:
    """A budget that admits all, drafts nothing, and gives prompts a fixed share beside streams."""

    def admits(self, active, newcomer, now):
        return True

    def prompt_budget(self, streams, room, samples, now):
        return PromptBudget(StepCost(1), StepWork(), SHARED_TOKENS if streams else room, samples, 1e9, 1e9)

    def drafts(self, streams, room, now):
        return []


class Whimsical:
    """A budget that decides at random. Its drafts are right up to a random point."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def admits(self, active, newcomer, now):
        return not active or self.random.random() < 0.7

    def prompt_budget(self, streams, room, samples, now):
        return PromptBudget(
            StepCost(1),
            StepWork(),
            room,
            samples,
            *self.random.choices([0, 3, 1e9] if streams else [1e9], k=2),
        )

    def drafts(self, streams, room, now):
        for one in self.random.sample(streams, self.random.randint(0, len(streams))):
            tokens = one.tokens[:]
            for _ in range(self.random.randint(0, min(room, one.tokens_left - 1))):
                tokens.append(next_token(tokens) ^ (self.random.random() < 0.1))
                room -= 1
            yield one, tokens[len(one.tokens) :]


def next_token(tokens):
    return zlib.crc32(tokens) % 50


def answer(one):
    """What it must generate, however it is run."""
    tokens = one.tokens[: one.prompt_length]
    for _ in range(one.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in one.stop_tokens:
            return tokens, SequenceStatus.FINISHED_STOP
    return tokens, SequenceStatus.FINISHED_LENGTH


def samples(row):
    if row.masks:
        return [Sampled(int.from_bytes(mask, "little").bit_length() - 1) for mask in row.masks]
    return [Sampled(next_token(row.tokens[: end + 1])) for end in range(row.end - row.samples, row.end)]


def sequence(tokens, max_tokens=1, tenant=b"a", **fields):
    return Sequence(array("i", tokens), len(tokens), tenant, max_tokens, **fields)


def step(scheduler):
    planned = scheduler.schedule(1)
    for one, row in planned.rows.items():
        scheduler.record(one, row, samples(row), 1)
    return planned


def content(one, tokens, position):
    return one.root_key, tokens[: position + 1].tobytes()


def slot(pages, position):
    return pages[position // PAGE_TOKENS], position % PAGE_TOKENS


class Machine(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 1000), limits=st.sampled_from([LIMITS, SchedulerLimits(48, 48)]))
    def begin(self, seed, limits):
        self.limits = limits
        self.scheduler = scheduler_of(PAGES, limits, Whimsical(seed))
        self.memory = {}
        self.sequences = []
        self.scored = {}
        self.in_flight = None

    def with_status(self, *statuses):
        return [one for one in self.sequences if one.status in statuses]

    @rule(
        runs=st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 31, 32, 33])), min_size=1, max_size=4),
        max_tokens=st.sampled_from([0, 1, 2, 40, 120]),
        tenant=st.sampled_from([b"a", b"b"]),
        handoff=st.booleans(),
        stops=st.frozensets(st.integers(0, 49), max_size=1),
        scores=st.booleans(),
    )
    def add(self, runs, max_tokens, tenant, handoff, stops, scores):
        tokens = [token for token, count in runs for _ in range(count)]
        one = sequence(
            tokens, max_tokens, tenant, wants_handoff=handoff and max_tokens > 0, stop_tokens=stops
        )
        if scores and max_tokens and len(tokens) > 1:
            one.scoring, self.scored[one] = PromptScoring(Sampling(), 50), []
        self.sequences.append(one)
        self.scheduler.admission.add(one, 1)

    @precondition(lambda self: self.sequences)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.admission.remove(data.draw(st.sampled_from(self.sequences)))

    @precondition(lambda self: self.with_status(SequenceStatus.WAITING_FOR_KV))
    @rule(data=st.data(), breaks=st.booleans())
    def receive(self, data, breaks):
        one = data.draw(st.sampled_from(self.with_status(SequenceStatus.WAITING_FOR_KV)))
        if not breaks:
            self.write(one, one, range(one.computed, one.computed + PAGE_TOKENS))
            self.scheduler.admission.on_page_loaded(one)
        if breaks or one.computed == one.reusable_pages * PAGE_TOKENS:
            self.scheduler.admission.on_load_done(one)

    @rule(count=st.sampled_from([1, 2, 40]))
    def run_steps(self, count):
        """The last one is left running, so that other rules happen in the middle of it."""
        for _ in range(count):
            self.finish_step()
            steady = self.scheduler.admission.steady
            self.in_flight = self.scheduler.schedule(1)
            rows = self.in_flight.rows
            assert not (steady and (self.in_flight.admitted or self.in_flight.preempted))
            assert sum(row.end - row.start for row in rows.values()) <= self.limits.step_tokens
            assert sum(row.samples for row in rows.values()) <= self.limits.sequences
            assert all(one in rows for one in self.with_status(SequenceStatus.RUNNING) if one.token_deadline)

    def finish_step(self):
        rows = self.in_flight.rows if self.in_flight else {}
        for one, row in rows.items():
            self.write(one, row, range(row.start, row.end))
        for one, row in rows.items():
            if one.status is SequenceStatus.RUNNING:
                assert all(
                    self.memory[slot(row.pages, p)] == content(one, row.tokens, p) for p in range(row.end)
                )
                before, scoring = len(one.tokens), one.scoring
                kept = [sample.token for sample in self.scheduler.record(one, row, samples(row), 1)]
                if scoring:
                    self.scored[one] += zip(range(row.end - row.samples, row.end), kept, strict=True)
                assert list(one.tokens[before:]) == ([] if scoring else kept)
                assert one.status is not SequenceStatus.RUNNING or one.missing_pages >= 0

    def write(self, one, row, positions):
        self.memory.update((slot(row.pages, p), content(one, row.tokens, p)) for p in positions)

    @invariant()
    def a_key_finds_the_kv_of_its_own_tokens(self):
        for one in self.sequences:
            for number, page in enumerate(
                self.scheduler.admission.pool.find(one.keys(len(one.tokens) // PAGE_TOKENS))
            ):
                last = (number + 1) * PAGE_TOKENS - 1
                assert self.memory[page, PAGE_TOKENS - 1] == content(one, one.tokens, last)

    @invariant()
    def pages_are_accounted_for(self):
        check_pages(self.scheduler)
        assert len(self.scheduler.admission.active) <= self.limits.sequences

    def teardown(self):
        """Whatever was not cancelled finishes, and then every page is free or cached."""
        for _ in range(sum(one.max_tokens + 100 for one in self.with_status(*LIVE))):
            if not self.with_status(*LIVE):
                break
            self.run_steps(1)
            for one in self.with_status(SequenceStatus.WAITING_FOR_KV):
                self.scheduler.admission.on_load_done(one)
            for one in self.with_status(SequenceStatus.RUNNING):
                if not one.pending:
                    self.scheduler.admission.remove(one)
        assert not self.with_status(*LIVE)
        for one in self.with_status(SequenceStatus.FINISHED_STOP, SequenceStatus.FINISHED_LENGTH):
            assert (one.tokens, one.status) == answer(one)
            if one in self.scored:
                assert self.scored[one] == list(enumerate(one.tokens[1 : one.prompt_length]))
        assert self.scheduler.admission.pool.available == PAGES
        check_pages(self.scheduler)


TestAnyMixOfEvents = Machine.TestCase
TestAnyMixOfEvents.settings = settings(max_examples=70, deadline=None, derandomize=True, database=None)


def test_a_long_prompt_is_cut_so_that_streams_keep_moving():
    scheduler = scheduler_of(PAGES, LIMITS, Plain())
    stream, prompt = sequence([1], 50), sequence([2] * 100)
    scheduler.admission.add(stream, 1)
    step(scheduler)
    scheduler.admission.add(prompt, 1)
    sizes = [[row.end - row.start for row in step(scheduler).rows.values()] for _ in range(5)]
    assert sizes == [[1, SHARED_TOKENS]] * 5
    assert prompt.status is SequenceStatus.FINISHED_LENGTH


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    scheduler = scheduler_of(PAGES, LIMITS, Plain())
    for last in (2, 3):
        scheduler.admission.add(sequence([1] * 96 + [last]), 1)
    computed = sum(row.end - row.start for _ in range(6) for row in step(scheduler).rows.values())
    assert not scheduler.admission.active
    assert computed < 97 + 2 * PAGE_TOKENS


def test_a_reservation_is_preempted_for_a_running_sequence():
    scheduler = scheduler_of(4, LIMITS, Plain())
    receiving, stream = sequence([1] * 60, wants_handoff=True), sequence([2] * 30, 60)
    scheduler.admission.add(receiving, 1)
    scheduler.admission.add(stream, 1)
    preempted = [one for _ in range(60) for one in step(scheduler).preempted]
    assert preempted == [receiving]
    assert stream.status is SequenceStatus.FINISHED_LENGTH


def test_the_least_recently_used_pages_are_evicted_first():
    scheduler = scheduler_of(4, LIMITS, Plain())
    old, recent = sequence([1] * 33), sequence([2] * 33)
    for one in (old, recent, sequence([3] * 70)):
        scheduler.admission.add(one, 1)
        while one.status in LIVE:
            step(scheduler)
    assert not scheduler.admission.pool.find(old.keys(1))
    assert scheduler.admission.pool.find(recent.keys(1))


def test_a_draft_leaves_the_last_pages_to_the_other_streams():
    class Eager(Plain):
        def drafts(self, streams, room, now):
            return [(streams[0], array("i", [99] * room))]

    for pages, ends in [(3, [32, 31]), (4, [64, 31]), (5, [77, 31])]:
        scheduler = scheduler_of(8, SchedulerLimits(48, 96), Eager())
        for token in (1, 2):
            scheduler.admission.add(sequence([token] * 30, 60), 1)
        step(scheduler)
        for _ in range(8 - pages):
            scheduler.admission.pool.allocate()
        planned = step(scheduler)
        assert ([row.end for row in planned.rows.values()], planned.preempted) == (ends, [])
        assert scheduler.admission.pool.available == pages - 2
