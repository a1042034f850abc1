"""The parts of `make bench` that decide: ratios, turns, checks, the goodput rules and the saved table."""

import json
import random
from functools import partial

import pytest

from compare import OWN_MODELS, experts, goodput, results
from compare.__main__ import rows_by_model
from compare.load import check
from compare.measurement import Measurement, Target, against_best
from compare.rounds import interleave, race
from compare.run import BenchRun, MissingPeerError, RowError
from tercet.bench.goodput import GoodputSearch
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.common.arguments import LatencySlo
from tercet.common.traces.trace import TraceEntry, TrafficTrace

SPLIT, TOGETHER = goodput.LAYOUTS


def test_the_ratio_is_against_the_best_peer_whatever_the_machine_does_between_rounds():
    drift = [random.Random(seed).uniform(0.5, 2) for seed in range(7)]
    rounds = {name: [it * each for each in drift] for name, it in {"Tercet": 6, "a": 2, "b": 4}.items()}
    more = against_best("work", "tokens/s", rounds, Target(1.4))
    less = against_best("work", "ms", rounds, Target(1), lower_is_better=True)
    assert (more.peer, more.ratio, more.met) == ("b", pytest.approx(1.5), True)
    assert (less.peer, less.ratio, less.met) == ("a", pytest.approx(1 / 3), False)


def test_without_a_peer_only_a_target_on_the_value_has_a_verdict():
    assert against_best("work", "s", {"Tercet": [2]}, Target(1.5)).met is None
    assert against_best("work", "s", {"Tercet": [2]}, Target(3, "value", at_most=True)).met is True


def test_each_side_goes_first_in_turn_and_the_warm_up_does_not_count():
    calls = []
    sides = {name: lambda name=name: calls.append(name) or len(calls) for name in "abc"}
    assert interleave(sides, 3)["a"] == [4, 9, 11]
    assert "".join(calls) == "abc" + "abc" + "bca" + "cab"


def test_a_race_drops_only_peers_that_are_far_behind_another_peer():
    figures = {
        "us": [1] * 4,
        "best": [70, 100, 100, 100],
        "near": [95] * 4,
        "far": [30] * 4,
        "slow": [70] * 4,
    }
    stayed, dropped = race({name: partial(next, iter(it)) for name, it in figures.items()}, 4, "us")
    assert stayed == {name: figures[name] for name in ("us", "best", "near")}
    assert dropped == {"far": [30], "slow": [70, 70]}


@pytest.mark.parametrize(
    "flaw", [{"prompt_tokens": 4}, {"output_tokens": 4}, {"cached_tokens": 1}, {"error": "HTTP 500"}]
)
def test_unequal_work_is_not_reported(flaw):
    good = {"arrival": 0, "asked_tokens": 5, "ended": 1, "prompt_tokens": 3, "output_tokens": 5}
    check("peer", [BenchRequest([1, 2, 3], 5)], [RequestRecord(**good)])
    with pytest.raises(RowError, match="peer"):
        check("peer", [BenchRequest([1, 2, 3], 5)], [RequestRecord(**good | flaw)])


def test_the_trace_is_cut_from_its_middle_and_keeps_its_spacing():
    trace = goodput.excerpt(TrafficTrace([TraceEntry(i * i, 160 * i, 16 * i) for i in range(7)]), 3)
    assert trace.entries == [TraceEntry(0, 20, 2), TraceEntry(5, 30, 3), TraceEntry(12, 40, 4)]


def test_goodput_is_judged_by_the_better_layout_against_the_better_peer():
    limits = {SPLIT: 5, TOGETHER: 9, "good": 2.5, "poor": 0.3}
    searches = {name: GoodputSearch(2) for name in limits}
    while rates := goodput.next_rates(searches):
        for name, rate in rates.items():
            searches[name].add(rate, rate <= limits[name])
    split, together = goodput.findings(searches, LatencySlo(1.5, 0.06), {})
    assert len(searches["poor"].trials) == 1
    assert (split.met, together.met, together.peer) == (None, True, "good")
    assert together.ratio == pytest.approx(9 / 2.5, rel=0.1)


@pytest.mark.parametrize("passed", [True, False])
def test_a_peer_whose_search_never_closed_gives_no_ratio(passed):
    searches = {name: GoodputSearch(2, trials=[(2, passed)]) for name in (SPLIT, TOGETHER, "peer")}
    assert [it.ratio for it in goodput.findings(searches, LatencySlo(1.5, 0.06), {})] == [None, None]


def test_parts_of_a_run_make_one_table_and_a_repeated_row_replaces_the_first(tmp_path):
    for row, value in (("prefill", 1), ("decode", 2), ("prefill", 3)):
        finding = Measurement(row, "tokens/s", value, Target(2.5), "peer", 1, value)
        results.save(results.RowResult("m", row, {}, findings=[finding], skipped=["give VLLM="]), tmp_path)
    lines = results.merge(tmp_path).splitlines()
    assert [line.split("|")[8].strip() for line in lines[2:4]] == ["MISSED", "met"]
    assert lines[4:] == ["", "- Skipped in decode, prefill: give VLLM="]
    saved = json.loads((tmp_path / "results.json").read_text())
    assert [it["findings"][0]["value"] for it in saved] == [2, 3]


def test_a_row_runs_with_every_model_or_the_first_or_its_own():
    own = {OWN_MODELS["experts"]: ["experts"]}
    plan = rows_by_model(["a", "b", "a"], ["decode", "experts", "gateway"])
    assert plan == {"a": ["decode", "gateway"], "b": ["decode"], **own}
    assert rows_by_model(["a", "b"], ["experts"]) == own


def test_passages_are_whole_and_the_same_for_every_server_and_none_could_be_cached():
    tokens = [*range(400), *range(32), *[7] * 8, *range(1000, 1079)]
    found = experts.passages(tokens, 40)
    assert found == experts.passages(tokens, 40) != sorted(found)
    assert {len(it) for it in found} == {40}
    assert len({tuple(it[:32]) for it in found}) == len(found) == 11


def test_a_missing_peer_says_how_to_supply_it(tmp_path):
    run = BenchRun("org/Model", tmp_path, tmp_path, {"gguf": tmp_path})
    with pytest.raises(MissingPeerError, match="VLLM= or --vllm"):
        run.peer("vllm")
    assert not run.has_llama(weights="q8_0")
    assert "LLAMA=" in run.skipped[0]
    assert "Model-q8_0.gguf" in run.skipped[1]
