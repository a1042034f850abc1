"""The policy in a closed loop, with modelled workers under seeded load."""

import importlib.util
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tercet_core.resources.scaling import AutoscaleSpec, SloSpec

SCRIPT = Path(__file__).parents[3] / "scripts" / "replay_autoscaling.py"
spec = importlib.util.spec_from_file_location("replay_autoscaling", SCRIPT)
replay = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(replay)

SLO = SloSpec(ttft="2s", tpot="20ms")


def traffic(seed, *phases, prompt=2000, output=200):
    """Each phase is its length in seconds and its requests a second."""
    chance, requests, start = random.Random(seed), [], 0
    for seconds, rate in phases:
        times = sorted(start + seconds * chance.random() for _ in range(round(seconds * rate)))
        requests += [
            replay.TraceArrival(at, *(round(size * chance.uniform(0.5, 1.5)) for size in (prompt, output)))
            for at in times
        ]
        start += seconds
    return requests


def run(requests, least=1, slo=SLO, linger=120, **hardware):
    sizes = dict.fromkeys(("prefill", "decode"), AutoscaleSpec(min=least, max=32))
    return replay.AutoscalingReplay(sizes, slo, replay.ModelledHardware(**hardware)).run(requests, linger)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("role", "reason", "shape", "hardware"),
    [
        ("prefill", "QueuedPrompts", {"prompt": 6000, "output": 10}, {}),
        ("decode", "KvPressure", {"prompt": 1000, "output": 1000}, {"kv_tokens": 40_000}),
        ("decode", "SlowTokens", {"prompt": 100, "output": 600}, {"step_ms_per_sequence": 0.5}),
    ],
)
def test_a_burst_grows_the_role_that_is_short_and_the_pool_recovers(seed, role, reason, shape, hardware):
    requests = traffic(seed, (100, 0.3), (400, 10), (900, 0.3), **shape)
    result = run(requests, **hardware)
    at, first_role, decision = result.changes[0]
    assert (first_role, decision.reason) == (role, reason)
    assert 100 < at <= 115
    late, met = ([r for r in these if r.at > 400] for these in (requests, result.met))
    assert len(met) > 0.95 * len(late)
    assert [len(pods) for pods in result.pods.values()] == [1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_a_steady_load_does_not_flap(seed):
    result = run(traffic(seed, (2400, 10), prompt=5000, output=600), linger=0)
    assert len([at for at, _, _ in result.changes if at > 1200]) <= 2


def test_a_tpot_out_of_reach_adds_few_workers():
    result = run(traffic(0, (900, 5)), slo=SloSpec(tpot="5ms"))
    assert max([1, *(decision.replicas for _, _, decision in result.changes)]) <= 3


def test_no_request_is_lost_wherever_it_falls_around_a_stop():
    for gap in range(304, 324, 2):
        requests = [replay.TraceArrival(at, 500, 50) for at in (0, 100, 100 + gap)]
        result = run(requests, least=0, slo=SloSpec(ttft="70s"), linger=400)
        assert result.met == requests
        assert not any(result.pods.values())


def test_both_kinds_of_trace_read_alike(tmp_path):
    rows = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:48.5000000,7,1\r\n"
    (tmp_path / "a").write_text(f"{rows}2023-11-16 18:15:46.0000000,30,4\r\n\r\n", "utf-8-sig")
    line = '{"timestamp": %d, "input_length": %d, "output_length": %d}\n'
    (tmp_path / "b").write_text(line % (1000, 30, 4) + line % (3500, 7, 1))
    assert replay.read_trace(tmp_path / "a") == replay.read_trace(tmp_path / "b") == [(0, 30, 4), (2.5, 7, 1)]
    done = subprocess.run([sys.executable, SCRIPT, tmp_path / "a"], capture_output=True, text=True)
    assert "fixed at 1 prefill + 1 decode: 100.0% within the SLO" in done.stdout


def test_a_file_that_is_no_trace_is_explained(tmp_path):
    (tmp_path / "a").write_text("time,tokens\n1,2\n")
    done = subprocess.run([sys.executable, SCRIPT, tmp_path / "a"], capture_output=True, text=True)
    assert done.stderr.startswith(f"{tmp_path / 'a'}:2: no trace starts by this line")
