"""Two classes of work in the scheduler, on a clock that the test moves."""

from array import array
from collections import Counter

from support.scheduling import check_pages, scheduler_of
from tercet_workers.backends.base import Sampled
from tercet_workers.scheduling.budget import StepBudget
from tercet_workers.scheduling.cost import StepWork
from tercet_workers.scheduling.fairness import PATIENCE_SECONDS
from tercet_workers.scheduling.scheduler import SchedulerLimits
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus

TPOT = 0.03


class Bench:
    """A step takes 10 ms, and 1 ms for each token."""

    def __init__(self, pages=400, max_sequences=32):
        self.budget = StepBudget("throughput", 0.011)
        self.scheduler = scheduler_of(pages, SchedulerLimits(max_sequences, 256), self.budget)
        self.now = 1.0
        self.times = {}

    def add(self, length, max_tokens, tenant=b"a", **fields):
        tokens = array("i", [len(self.times)] * length)
        one = Sequence(tokens, length, tenant, max_tokens, tpot_seconds=TPOT, **fields)
        self.times[one] = [self.now]
        self.scheduler.admission.add(one, self.now)
        return one

    def step(self):
        step = self.scheduler.schedule(self.now)
        assert step.rows
        work = StepWork.of(step.rows.values())
        seconds = 0.01 + 0.001 * work.tokens
        self.now += seconds
        for one, row in step.rows.items():
            if self.scheduler.record(one, row, [Sampled(7)] * row.samples, self.now):
                self.times[one].append(self.now)
        self.budget.learn(work, work.samples, seconds)
        check_pages(self.scheduler)
        return step

    def run(self, done, seconds=600):
        deadline = self.now + seconds
        while not done():
            assert self.now < deadline
            self.step()


def ended(*sequences):
    return lambda: all(one.status is SequenceStatus.FINISHED_LENGTH for one in sequences)


def test_flex_work_fills_what_a_stream_leaves_of_its_target():
    bench = Bench()
    flex = [bench.add(100, 100, flex=True) for _ in range(300)]
    bench.run(lambda: bench.now > 20)
    before, stream = sum(one.furthest for one in flex), bench.add(10, 200)
    bench.run(ended(stream))
    added, first, *_, last = bench.times[stream]
    assert first - added < 0.03
    assert (last - first) / 199 <= TPOT
    assert sum(one.furthest for one in flex) - before > 200 * 8


def test_flex_work_is_preempted_at_once_for_pages_or_a_batch_slot_and_then_finishes():
    for bench, length in ((Bench(pages=12), 300), (Bench(max_sequences=3), 10)):
        flex = [bench.add(70, 25, flex=True) for _ in range(3)]
        bench.run(lambda flex=flex: all(one.decoding for one in flex))
        urgent = bench.add(length, 5)
        step = bench.step()
        assert urgent in step.rows
        assert step.preempted
        bench.run(ended(urgent, *flex))


def test_flex_work_never_displaces_an_interactive_sequence():
    bench = Bench(pages=6)
    stream = bench.add(100, 80)
    bench.step()
    flex = bench.add(40, 80, flex=True)
    while stream.status is SequenceStatus.RUNNING:
        assert stream not in bench.step().preempted
    bench.run(ended(flex))


def test_flex_work_finishes_under_endless_interactive_overload():
    bench = Bench(pages=10, max_sequences=2)
    flex = bench.add(100, 60, flex=True)
    while flex.status is not SequenceStatus.FINISHED_LENGTH:
        assert bench.now < 8 * PATIENCE_SECONDS
        while len(bench.scheduler.admission.waiting) < 4:
            bench.add(100, 30)
        bench.step()
    assert bench.times[flex][1] > PATIENCE_SECONDS


def test_tenants_share_a_class_evenly_however_much_each_asks():
    for flex in (False, True):
        bench = Bench(max_sequences=6)
        asked = [
            bench.add(8, 20, tenant, flex=flex) for tenant, n in ((b"a", 90), (b"b", 30)) for _ in range(n)
        ]
        bench.run(ended(*asked[90:]))
        served = Counter(one.root_key for one in asked if one.status is SequenceStatus.FINISHED_LENGTH)
        assert 27 <= served[b"a"] <= 33
