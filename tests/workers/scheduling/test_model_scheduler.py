"""Whose turn it is among models, on a clock that the test moves."""

import math
import random
from collections import Counter

import pytest

from tercet_workers.scheduling.fairness import PATIENCE_SECONDS
from tercet_workers.scheduling.model_scheduler import (
    LEAST_QUANTUM_SECONDS,
    ModelPriority,
    ModelResidency,
    ModelScheduler,
)


class Bench:
    """One compute thread and one loader. `steps` and `loads` are each model's, in seconds."""

    def __init__(self, sizes, budget, steps=None, loads=None):
        self.residencies = [ModelResidency(size, resident=False) for size in sizes]
        self.scheduler = ModelScheduler(self.residencies, budget)
        self.steps = dict(zip(self.residencies, steps or [0.01] * len(sizes), strict=True))
        self.loads = dict(zip(self.residencies, loads or [0.1] * len(sizes), strict=True))
        self.now, self.stepping, self.loading = 100.0, None, None
        self.step_end = self.load_end = math.inf
        self.busy, self.loaded, self.longest_wait, self.waiting = Counter(), Counter(), Counter(), {}

    def set_priority(self, *priorities):
        for residency, need in zip(self.residencies, priorities, strict=True):
            self.scheduler.set_priority(residency, need, self.now)
            if need < ModelPriority.FLEX:
                self.waiting.pop(residency, None)
            else:
                self.waiting.setdefault(residency, self.now)
        return self

    def run(self, seconds):
        end, scheduler = self.now + seconds, self.scheduler
        while self.now < end:
            self.decide()
            assert (
                sum(it.size for it in self.residencies if it.resident or it is self.loading)
                <= scheduler.budget
            )
            self.now = min(self.step_end, self.load_end, self.now + 0.05)
            for residency, since in self.waiting.items():
                self.longest_wait[residency] = max(self.longest_wait[residency], self.now - since)
            if self.now == self.load_end:
                scheduler.on_loaded(self.loading, self.loads[self.loading], self.now)
                self.loaded[self.loading] += 1
                self.loading, self.load_end = None, math.inf
            if self.now == self.step_end:
                scheduler.on_step_done(residency := self.stepping, self.steps[residency], self.now)
                self.busy[residency] += self.steps[residency]
                if residency in self.waiting:
                    self.waiting[residency] = self.now
                self.stepping, self.step_end = None, math.inf
        return self

    def decide(self):
        swap = None if self.loading else self.scheduler.next_swap(self.now)
        if swap and self.stepping not in swap.outgoing:
            for residency in swap.outgoing:
                self.scheduler.on_unloaded(residency, self.now)
            self.loading, self.load_end = swap.incoming, self.now + self.loads[swap.incoming]
        if not self.stepping and (residency := self.scheduler.next_step(self.now)):
            self.scheduler.on_turn_start(residency, self.now)
            self.stepping, self.step_end = residency, self.now + self.steps[residency]

    @property
    def resident(self):
        return [number for number, residency in enumerate(self.residencies) if residency.resident]


NONE, SOON, FLEX, INTERACTIVE = ModelPriority


@pytest.mark.parametrize("load", [0.001, 0.2, 5.0])
def test_busy_models_are_served_in_batches_however_long_a_load_takes(load):
    bench = Bench([1, 1, 1], 1, loads=[load] * 3).set_priority(*[INTERACTIVE] * 3).run(300)
    assert sum(bench.busy.values()) > 0.79 * 300
    assert sum(bench.loaded.values()) <= 300 / LEAST_QUANTUM_SECONDS
    assert min(bench.busy.values()) > 0.25 * 300


def test_only_as_many_idle_models_leave_as_must_and_the_least_recently_used_first():
    bench = Bench([1, 1, 1, 1, 3], 3)
    for number in (1, 0, 2, 3):
        bench.set_priority(*(INTERACTIVE if it == number else NONE for it in range(5))).run(1)
    assert bench.resident == [0, 2, 3]
    assert bench.set_priority(NONE, NONE, NONE, NONE, INTERACTIVE).run(0.2).resident == [4]
    bench = (
        Bench([1, 3, 3], 4)
        .set_priority(INTERACTIVE, NONE, NONE)
        .run(1)
        .set_priority(NONE, INTERACTIVE, NONE)
        .run(1)
    )
    assert bench.set_priority(NONE, NONE, INTERACTIVE).run(1).resident == [0, 2]


def test_a_model_that_waits_for_kv_is_loaded_early_but_displaces_no_work():
    bench = Bench([1, 1], 1).set_priority(FLEX, NONE).run(1)
    assert bench.set_priority(FLEX, SOON).run(60).resident == [0]
    assert bench.set_priority(NONE, SOON).run(0.2).resident == [1]


def test_a_load_does_not_hold_up_a_model_that_stays():
    bench = Bench([1, 1, 1], 2, loads=[0.1, 0.1, 5]).set_priority(INTERACTIVE, INTERACTIVE, NONE).run(1)
    bench.set_priority(INTERACTIVE, NONE, INTERACTIVE).longest_wait.clear()
    assert bench.run(10).resident == [0, 2]
    assert bench.longest_wait[bench.residencies[0]] < 0.05


@pytest.mark.parametrize("budget", [1, 2])
def test_interactive_work_goes_before_flex_work_which_still_moves(budget):
    bench = Bench([1, 1], budget, steps=[0.1, 0.01], loads=[0.01, 0.01]).set_priority(FLEX, NONE).run(0.15)
    flex, interactive = bench.set_priority(FLEX, INTERACTIVE).run(200).residencies
    assert bench.busy[interactive] > 0.94 * 200
    assert bench.longest_wait[interactive] < 0.4
    assert bench.longest_wait[flex] < PATIENCE_SECONDS + 0.5


def test_flex_work_that_is_always_put_out_before_its_first_step_does_not_starve():
    bench = Bench([1, 1], 1)
    for _ in range(30):
        bench.set_priority(FLEX, INTERACTIVE).run(1).set_priority(FLEX, NONE).run(0.01)
    assert bench.busy[bench.residencies[0]]


def test_models_share_the_thread_by_time_and_one_that_was_idle_is_owed_nothing():
    bench = Bench([1, 1], 2, steps=[0.5, 0.01]).set_priority(INTERACTIVE, NONE).run(100)
    bench.busy.clear()
    bench.set_priority(INTERACTIVE, INTERACTIVE).run(20)
    assert [*bench.busy.values()] == pytest.approx([10, 10], abs=0.6)


@pytest.mark.parametrize("seed", range(30))
def test_no_model_waits_for_more_than_a_round(seed):
    chance = random.Random(seed)
    count = chance.randint(2, 5)
    sizes = [chance.randint(1, 4) for _ in range(count)]
    steps, loads = ([chance.choice(options) for _ in sizes] for options in ([0.02, 0.3], [0.001, 0.1, 1]))
    bench = Bench(sizes, chance.randint(max(sizes), sum(sizes)), steps, loads)
    steady = chance.choice([FLEX, INTERACTIVE])
    while bench.now < 220:
        bench.set_priority(steady, *chance.choices(list(ModelPriority), k=count - 1)).run(
            chance.expovariate(2)
        )
    each = [load + max(LEAST_QUANTUM_SECONDS, 4 * load) + 2 * sum(steps) for load in loads]
    patience = max(PATIENCE_SECONDS, 16 * loads[0], 20 * sum(steps)) if steady is FLEX else 0
    assert bench.longest_wait[bench.residencies[0]] <= patience + sum(each)
