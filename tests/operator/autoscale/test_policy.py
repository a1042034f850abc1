"""The policy alone, on loads that are written out or drawn at random."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_core.resources.scaling import AutoscaleSpec, SloSpec
from tercet_core.settings.reports import GatewayLoad, PoolLoad, WorkerLoad
from tercet_operator.autoscale.policy import ScaleTarget, ScalingState, decide

SLO = SloSpec(ttft="2s", tpot="20ms")


def load(complete=True, **figures):
    figures = {"prefill_workers": 1, "decode_workers": 1} | figures
    return PoolLoad(own=GatewayLoad(**figures), workers=WorkerLoad(**figures), complete=complete)


def backlog(seconds, workers=1, **figures):
    """Prompts that would take one worker that long."""
    busy = {"prefill_workers": workers, "prefill_busy": workers, "read_tokens": 1000 * workers}
    busy["arriving_tokens"] = busy["read_tokens"]
    queue = {"queued_tokens": 1000 * seconds, "queued_requests": seconds, "arrivals": 1}
    return load(**busy | queue | figures)


def streams(count, workers, fixed, each):
    tpot = fixed + each * max(1, count / workers)
    busy = {"decode_workers": workers, "decode_busy": min(count, workers), "decode_running": count}
    return load(streams=count, output_tokens=count / tpot, requests=count, **busy)


class Pool:
    def __init__(self, prefill=1, decode=1, **bounds):
        self.sizes = {"prefill": prefill, "decode": decode}
        self.bounds = AutoscaleSpec(**{"max": 20} | bounds)
        self.memory, self.now = ScalingState(), 0

    def see(self, load, seconds=2):
        for _ in range(seconds // 2):
            self.now += 2
            sizes = {role: ScaleTarget(self.bounds, count) for role, count in self.sizes.items()}
            self.last, self.memory = decide(sizes, SLO, load, self.memory, self.now)
            self.sizes = {role: decision.replicas for role, decision in self.last.items()}
        return tuple(self.sizes.values())


def test_a_backlog_adds_prefill_at_once_and_no_more_while_the_pods_start():
    pool = Pool()
    assert pool.see(backlog(0.5)) == (1, 1)
    assert pool.see(backlog(1.5)) == (2, 1)
    assert pool.last["prefill"].reason == "QueuedPrompts"
    assert pool.see(backlog(1.5), 120) == (2, 1)
    assert pool.see(backlog(500), 120) == (3, 1)
    assert pool.see(backlog(500, workers=3)) == (6, 1)


def test_a_queue_that_will_be_gone_before_a_pod_starts_adds_none():
    assert Pool(3).see(backlog(100, workers=3, arriving_tokens=1000)) == (3, 1)
    assert Pool(3).see(backlog(300, workers=3, arriving_tokens=1000)) == (5, 1)


def test_a_queue_counts_before_its_first_prompt_is_read():
    assert Pool().see(backlog(5, read_tokens=0, reading_tokens=4000)) == (3, 1)


def test_a_full_decode_is_not_taken_for_a_prefill_shortage():
    full = {"decode_running": 10, "decode_waiting": 2, "decode_fullness": 1, "decode_busy": 1}
    pool = Pool()
    assert pool.see(backlog(8, prefill_busy=0.3, read_tokens=300, **full)) == (1, 3)
    assert pool.last["decode"].reason == "KvPressure"
    assert Pool().see(backlog(8, **full)) == (3, 2)


def test_one_sequence_that_fills_a_worker_adds_none():
    assert Pool().see(load(decode_running=1, decode_fullness=0.95), 10) == (1, 1)


@pytest.mark.parametrize("start", [1, 4, 20])
def test_decode_converges_near_the_fewest_workers_that_meet_tpot(start):
    pool = Pool(decode=start)
    for _ in range(1500):
        pool.see(streams(60, pool.sizes["decode"], fixed=0.010, each=0.001))
    assert 6 <= pool.sizes["decode"] <= 11  # Six just meet the target, and nine the aim below it.
    assert pool.last["decode"].reason == "Steady"


@pytest.mark.parametrize("count", [1, 8, 200])
@pytest.mark.parametrize("fixed", [0.021, 0.05, 1])
def test_a_tpot_that_one_stream_misses_does_not_run_to_max(count, fixed):
    pool, most = Pool(), 0
    for _ in range(140):
        most = max(most, pool.see(streams(count, pool.sizes["decode"], fixed, each=fixed / 100))[1])
    assert most <= min(count, 3)
    assert pool.last["decode"].reason == "TpotUnreachable"


def test_pods_go_only_after_a_whole_quiet_window():
    pool = Pool(min=0)
    assert pool.see(backlog(3)) == (3, 1)
    pool.see(load(), 290)
    assert pool.see(backlog(2, workers=3)) == (3, 1)
    assert pool.see(load(), 298) == (3, 1)
    assert pool.see(load()) == (0, 0)
    assert {decision.reason for decision in pool.last.values()} == {"Idle"}


@pytest.mark.parametrize("gap", [None, load(complete=False)])
def test_missing_signals_hold_the_size_and_start_the_window_again(gap):
    pool = Pool(4, 5, min=0)
    pool.see(load(), 200)
    assert pool.see(gap, 1000) == (4, 5)
    assert pool.last["decode"].reason == "SignalsMissing"
    assert pool.see(load(), 298) == (4, 5)
    assert pool.see(load()) == (0, 0)


def test_one_gateway_of_several_is_enough_to_grow():
    assert Pool().see(backlog(2, complete=False)) == (2, 1)


def test_only_a_long_prompt_wakes_prefill():
    pool, nobody = Pool(0, 0, min=0), {"prefill_workers": 0, "decode_workers": 0}
    assert pool.see(load(**nobody), 10) == (0, 0)
    assert pool.see(load(requests=1, **nobody), 1000) == (0, 1)
    assert pool.see(load(arrivals=0.1, arriving_tokens=3.2, prefill_workers=0)) == (1, 1)
    assert pool.last["prefill"].reason == "Woken"


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("start_seconds", [2, 30, 590])
def test_a_woken_pod_serves_for_a_whole_window_however_slowly_it_starts(role, start_seconds):
    pool, nobody = Pool(0, 0, min=0, scale_down_after="10s"), {"prefill_workers": 0, "decode_workers": 0}
    pool.see(load(**nobody), 1000)
    assert pool.see(load(arrivals=0.1, arriving_tokens=3.2, **nobody)) == (1, 1)
    assert pool.see(load(**nobody), start_seconds) == (1, 1)
    serving = load(**nobody | {f"{role}_workers": 1})
    pool.see(serving, 8)
    assert pool.sizes[role] == 1
    pool.see(serving)
    assert pool.sizes[role] == 0


def test_pods_that_never_serve_are_kept_while_requests_come_and_no_longer():
    pool, nobody = Pool(4, 8, min=0), {"prefill_workers": 0, "decode_workers": 0}
    assert pool.see(load(requests=50, arrivals=2, arriving_tokens=900, **nobody), 2000) == (4, 8)
    assert pool.see(load(**nobody), 300) == (0, 0)


def test_max_is_reported_while_it_holds_a_role_back():
    pool = Pool(max=2)
    assert pool.see(backlog(9), 4) == (2, 1)
    pool.see(backlog(1, workers=2), 30)
    assert pool.last["prefill"].reason == "AtMaximum"
    pool.see(backlog(1, workers=2), 60)
    assert pool.last["prefill"].reason == "Steady"


AMOUNTS = st.sampled_from([0, 0, 1e-9, 0.3, 1, 2, 7.5, 100, 1e4, 1e12])
FIGURES = st.fixed_dictionaries(dict.fromkeys([*GatewayLoad.model_fields, *WorkerLoad.model_fields], AMOUNTS))
LOADS = st.none() | st.builds(lambda complete, figures: load(complete, **figures), st.booleans(), FIGURES)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(LOADS, st.sampled_from([2, 12])), max_size=12), st.integers(0, 3), st.integers(0, 12)
)
def test_any_reports_keep_the_bounds_and_never_undo_a_rise_within_the_window(reports, least, start):
    pool = Pool(start, start, min=least, max=8, scale_down_after="20s")
    rose = dict.fromkeys(pool.sizes, 2)
    for report, seconds in reports:
        for _ in range(seconds // 2):
            before = pool.sizes
            pool.see(report)
            for role, count in pool.sizes.items():
                assert least <= count <= 8
                if count > before[role]:
                    assert report or count == least
                    rose[role] = pool.now
                elif count < min(before[role], 8):
                    assert report.complete
                    assert pool.now - rose[role] >= 20
            if report and report.own.requests:
                assert pool.sizes["decode"] >= 1
