"""The step budget with the real scheduler, on made-up machines of very different shapes."""

import itertools
import random
from array import array
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.scheduling import scheduler_of
from tercet_workers.backends.base import Sampled
from tercet_workers.scheduling.budget import StepBudget
from tercet_workers.scheduling.cost import StepCost, StepWork
from tercet_workers.scheduling.ngram import AcceptanceRate, NgramProposer
from tercet_workers.scheduling.scheduler import SchedulerLimits
from tercet_workers.scheduling.sequence import Sequence

MACHINES = {
    "narrow": lambda w: max(0.02, 0.003 * w.tokens + 0.0006 * w.samples) + 2e-6 * w.attended,
    "wide": lambda w: 0.006 + 0.0002 * w.tokens + 4e-7 * w.read + 1e-7 * w.attended,
    "no free tokens": lambda w: 0.002 + 0.01 * w.tokens + 2e-6 * w.attended,
    "graphs": lambda w: 0.003 + 0.006 * w.ragged + 5e-5 * w.tokens + 1e-7 * w.read,
    # Each token chooses a quarter of the experts, and reads those that no other has chosen.
    "experts": lambda w: 0.006 + 0.06 * (1 - 0.75**w.tokens) + 0.001 * w.tokens + 1e-6 * w.attended,
}
on_each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


class World:
    def __init__(self, machine, profile):
        self.machine = machine
        self.alone = machine(StepWork.streams(1, 100))
        self.budget = StepBudget(profile, 3 * self.alone)  # The first step is a slow one.
        self.scheduler = scheduler_of(4000, SchedulerLimits(256, 1024), self.budget)
        self.random = random.Random(0)
        self.now = 1.0
        self.slowness = 1
        self.scripts, self.times = {}, {}

    def add(self, prompt, output, tpot=0.1, **fields):
        key = self.random.randbytes(8)
        one = Sequence(array("i", prompt), len(prompt), key, len(output), tpot_seconds=tpot, **fields)
        self.scripts[one], self.times[one] = [*prompt, *output], []
        self.scheduler.admission.add(one, self.now)
        return one

    def words(self, count):
        return self.random.choices(range(50_000), k=count)

    def step(self):
        rows = self.scheduler.schedule(self.now).rows
        work = StepWork.of(rows.values())
        seconds = self.machine(work) * self.slowness * self.random.lognormvariate(0, 0.1)
        self.now += seconds
        self.budget.learn(work, sum(row.samples > 0 for row in rows.values()), seconds)
        for one, row in rows.items():
            samples = [*map(Sampled, self.scripts[one][row.end + 1 - row.samples : row.end + 1])]
            self.times[one] += [self.now] * len(self.scheduler.record(one, row, samples, self.now))
        return seconds

    def finish(self):
        while self.scheduler.admission.active or self.scheduler.admission.waiting:
            self.step()

    def tpot(self, one):
        times = self.times[one]
        return (times[-1] - times[0]) / (len(times) - 1)

    def batches(self, steps):
        return median(self.step() and len(self.scheduler.admission.active) for _ in range(steps))


def speed_up(machine, request, streams=1):
    seconds = []
    for profile in ("throughput", "speed"):
        world = World(machine, profile)
        for _ in range(2):  # The first round warms up.
            crowd = [world.add(*request(world), tpot=60) for _ in range(streams)]
            world.finish()
        # From the last prompt's end: the noise of a few long steps would outweigh what drafts do.
        seconds.append(world.now - max(world.times[one][0] for one in crowd))
    return seconds[0] / seconds[1]


def edit(world):
    text = world.words(300)
    return text, [token if at % 60 else 1 for at, token in enumerate(text)]


def misleading(run):
    def request(world):
        """The output copies short runs of the prompt, and never the token after one."""
        text = world.words(300)
        starts = [world.random.randrange(280) for _ in range(400 // run)]
        return text, [token for start in starts for token in text[start : start + run]]

    return request


@pytest.mark.parametrize("name", ["narrow", "wide", "graphs", "experts"])
def test_copying_is_sped_up(name):
    assert speed_up(MACHINES[name], edit) > 1.8


@on_each_machine
@pytest.mark.parametrize(("run", "streams"), [(2, 1), (3, 1), (4, 1), (6, 1), (12, 1), (3, 12)])
def test_misleading_repeats_cost_little(machine, run, streams):
    assert speed_up(machine, misleading(run), streams) > 0.97


@on_each_machine
def test_only_speed_keeps_the_target_under_overload(machine):
    within = {}
    for profile in ("speed", "throughput"):
        world = World(machine, profile)
        tpot = 1.2 * machine(StepWork.streams(10, 2000)._replace(ragged=True))
        crowd = [world.add(world.words(20), world.words(80), tpot) for _ in range(200)]
        world.finish()
        within[profile] = sum(world.tpot(one) <= tpot for one in crowd) / len(crowd)
    assert within["speed"] >= 0.95 > 0.5 > within["throughput"]


def test_the_batch_shrinks_for_a_neighbour_and_recovers():
    world = World(MACHINES["narrow"], "speed")
    for _ in range(400):
        world.add(world.words(10), world.words(world.random.randint(20, 40)))
    sizes = []
    for world.slowness in (1, 2, 1):
        world.batches(60)
        sizes.append(world.batches(40))
    assert sizes == [pytest.approx(size, rel=0.25) for size in (20, 10, 20)]


@pytest.mark.parametrize(("name", "least", "most"), [("narrow", 3, 9), ("no free tokens", 1, 2)])
def test_a_target_out_of_reach_admits_the_streams_that_are_nearly_free(name, least, most):
    world = World(MACHINES[name], "speed")
    for _ in range(100):
        world.add(world.words(10), world.words(40), tpot=0.001)
    assert least <= world.batches(300) <= most


@pytest.mark.parametrize("name", ["narrow", "wide", "no free tokens", "experts"])
@pytest.mark.parametrize("profile", ["speed", "throughput"])
def test_long_prompts_get_the_time_that_streams_can_spare(name, profile):
    machine = MACHINES[name]
    world = World(machine, profile)
    tpot = 3 * machine(StepWork.streams(2, 400)._replace(ragged=True))
    streams = [world.add(world.words(100), world.words(60), tpot) for _ in range(2)]
    world.batches(20)
    while any(one.tokens_left for one in streams):
        if len(world.scheduler.admission.active) + len(world.scheduler.admission.waiting) < 3:
            world.add(world.words(1000), [1], tpot)
        world.step()
    assert 0.8 * tpot < max(map(world.tpot, streams)) <= tpot


@pytest.mark.parametrize("name", ["narrow", "wide", "no free tokens"])
def test_requests_that_arrive_together_lose_little_to_the_budget(name):
    machine = MACHINES[name]
    world = World(machine, "throughput")
    for _ in range(2):  # The first round warms up.
        began, tpot = world.now, 5 * world.alone
        world.add(world.words(32), world.words(64), tpot)
        world.step()
        for _ in range(31):
            world.add(world.words(32), world.words(64), tpot)
        world.finish()
    at_once = machine(StepWork(1024, 32, 1024, 16384, True)) + 63 * machine(StepWork.streams(32, 32 * 64))
    assert world.now - began < 1.08 * at_once


def test_the_tail_of_a_handoff_is_spread_over_a_few_steps():
    world = World(MACHINES["narrow"], "throughput")
    for _ in range(4):
        world.add(world.words(100), world.words(200))
    world.batches(50)
    one = world.add(world.words(1500), [1], wants_handoff=True)
    world.step()
    for _ in range(one.reusable_pages):
        world.scheduler.admission.on_page_loaded(one)
    world.scheduler.admission.on_load_done(one)
    pauses = [world.step() for _ in range(4)]
    assert world.times[one]
    assert max(pauses) < 0.5 * world.machine(StepWork.streams(4, 600).with_prompt(1472, 28))


def test_the_cost_of_work_that_has_stopped_coming_does_not_wander():
    machine, chance = MACHINES["wide"], random.Random(0)
    cost = StepCost(3 * machine(StepWork.streams(1, 100)))

    def learn(work):
        cost.learn(work, machine(work) * chance.lognormvariate(0, 0.1) * chance.choices([1, 3], [49, 1])[0])

    for _ in range(100):
        learn(StepWork().with_prompt(0, chance.randint(1, 500)))
        learn(StepWork.streams(1, 100))
    for _ in range(200):  # From here on one user, whose prompts are nearly all cached.
        length = chance.randint(50, 2000)
        learn(StepWork().with_prompt(length, chance.randint(1, 31))._replace(samples=1))
        for _ in range(100):
            learn(StepWork.streams(1, length))
    long = StepWork().with_prompt(0, 500)
    assert 0.4 < cost.seconds(long) / machine(long) < 2.5


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    steps=st.lists(st.tuples(st.integers(1, 1024), st.sampled_from([0, 1e-9, 0.01, 1e4])), max_size=60),
    tpot=st.sampled_from([1e-45, 0.1, 3e38]),
)
def test_no_history_or_target_stops_progress(steps, tpot):
    world = World(MACHINES["narrow"], "speed")
    for tokens, seconds in steps:
        world.budget.learn(StepWork().with_prompt(0, tokens), 0, seconds)
    crowd = [world.add([1, 2] * 5, [1, 2] * 5, tpot) for _ in range(3)]
    world.batches(60)
    assert [one.tokens_left for one in crowd] == [0, 0, 0]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from([0, 256, 0xD800, 2**20]), min_size=1, max_size=3), max_size=8))
def test_a_draft_continues_an_earlier_copy_of_the_last_tokens(arrivals):
    tokens = array("i")
    proposer = NgramProposer(tokens, AcceptanceRate(10))
    for new in arrivals:
        tokens.extend(new)
        lengths = {  # Of the copy that ends before each position.
            at: sum(
                1
                for _ in itertools.takewhile(
                    lambda pair: pair[0] == pair[1], zip(tokens[:at][::-1], tokens[::-1], strict=False)
                )
            )
            for at in range(len(tokens))
        }
        longest = max(lengths.values())
        assert proposer.follow() == (longest > 0)
        if longest:
            assert proposer.draft(1)[0] in {tokens[at] for at in lengths if lengths[at] == longest}
