"""The simulation, against queueing theory, the closed formula and slow ways to work the same thing out."""

import math
import random
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest

from cli.plan.test_physics import predict, replica
from tercet.common.arguments import LatencySlo
from tercet.common.traces.trace import TraceEntry, TrafficTrace
from tercet.plan.capacity import AgentProfile, capacities
from tercet.plan.layout import CandidateLayout, KvStorage, RoleLayout
from tercet.plan.search import SLO_SHARE, LayoutSearch, replica_sizes, share_met
from tercet.plan.simulate import prefill_alone, simulate
from tercet.plan.steady import Load, steady_state
from tercet.plan.traffic import JobTurns, find_reuse, poisson_trace, traffic_of

STORAGE = KvStorage(link=50e9, disk=5e9)
FOUR = replica(count=4)


def poisson(rate, prompt=1024, output=256, count=2000, turns=JobTurns()):  # noqa: B008
    return traffic_of(poisson_trace(rate, prompt, output, count), rate, turns, 0.02)


def varied(seed, rate, count=400):
    chance = random.Random(seed)
    arrivals = [it.arrival for it in poisson_trace(rate, 1, 1, count).entries]
    entries = [TraceEntry(at, chance.randint(1, 6000), chance.choice([1, 2, 40, 300])) for at in arrivals]
    return traffic_of(TrafficTrace(entries), rate, JobTurns(), 0.02)


def test_prompts_queue_as_theory_says():
    """M/D/1 at half load waits half a service time."""
    seconds = FOUR.prompt_seconds(4096)
    waits = prefill_alone(
        RoleLayout(FOUR, 1), poisson(0.5 / seconds, 4096, count=20_000), KvStorage(math.inf, 1)
    ).ttft
    assert waits.mean() == pytest.approx(1.5 * seconds, rel=0.03)


@pytest.mark.parametrize("rate", [0.001, 4, 10])
def test_open_arrivals_agree_with_the_formula_for_as_many_users(rate):
    tpot = simulate(CandidateLayout(RoleLayout(FOUR, 1)), poisson(rate), STORAGE).tpot.mean()
    assert tpot == pytest.approx(predict(FOUR, 1024, 256, round(1 + rate * 256 * tpot)).tpot, rel=0.05)


@pytest.mark.parametrize("data", [1, 8])
def test_open_arrivals_on_a_split_agree_with_the_formula_for_as_many_users(data):
    role = RoleLayout(replace(replica("deepseek-r1", "nvidia-b200", weights="fp4"), data=data), 1)
    layout, rate = CandidateLayout(role, role), 12
    outcome = simulate(layout, poisson(rate), STORAGE)
    users = round(rate * (outcome.ttft.mean() + 256 * outcome.tpot.mean()))
    formula = steady_state(layout, Load(1024, 256, users), STORAGE.link)
    assert outcome.tpot.mean() == pytest.approx(formula.tpot, rel=0.07)


def test_a_search_tries_groups_only_where_there_are_experts():
    def sizes(model):
        return {(it.count, it.data) for it in replica_sizes(replica(model, "nvidia-h200"), 1000, 16)}

    assert sizes("deepseek-r1") == {(8, 1), (8, 8), (16, 1), (16, 2), (16, 16)}
    assert {data for _, data in sizes("llama-3.1-70b")} == {1}


@pytest.mark.parametrize(("seed", "rate", "batch"), [(0, 1, 1024), (1, 8, 1024), (2, 4, 3)])
def test_skipping_between_events_gives_what_single_steps_do(seed, rate, batch):
    traffic, now, waiting, running, first, last = varied(seed, rate), 0, list(range(400)), {}, {}, {}
    while waiting or running:
        now, new = now if running else max(now, traffic.arrivals[waiting[0]]), []
        while waiting and traffic.arrivals[waiting[0]] <= now and len(running) < batch:
            running[waiting[0]] = 0
            new.append(traffic.prompts[waiting.pop(0)])
            if sum(map(FOUR.prompt_work, new)) >= FOUR.prompt_work(8192):
                break
        context = sum(traffic.prompts[it] + n for it, n in running.items())
        step = FOUR.step(len(running), context / len(running), sum(new), sum(map(FOUR.attending, new)))
        now += max(step.seconds, FOUR.least_prompt_seconds * bool(new))
        for it in running:
            first.setdefault(it, now)
            last[it] = now
        running = {it: n + 1 for it, n in running.items() if n + 1 < traffic.outputs[it]}
    outcome = simulate(CandidateLayout(RoleLayout(FOUR, 1, batch)), traffic, STORAGE)
    slow = [(last[it] - first[it]) / max(traffic.outputs[it] - 1, 1) for it in range(400)]
    assert outcome.tpot.mean() == pytest.approx(np.mean(slow), rel=0.02)
    waits = [first[it] - traffic.arrivals[it] + FOUR.constants.request_seconds for it in range(400)]
    assert outcome.ttft.mean() == pytest.approx(np.mean(waits), rel=0.05)


def test_a_split_spares_streams_the_prompts_and_pays_for_the_link():
    traffic, split = poisson(3, 8000), CandidateLayout(RoleLayout(FOUR, 1), RoleLayout(FOUR, 2))
    fast, slow = (simulate(split, traffic, KvStorage(link, 1)) for link in (math.inf, 25e9))
    assert np.median(slow.ttft - fast.ttft) == pytest.approx(8000 * 327_680 / 25e9, rel=0.1)
    assert np.quantile(fast.tpot, 0.9) < np.quantile(
        simulate(CandidateLayout(RoleLayout(FOUR, 3)), traffic, STORAGE).tpot, 0.9
    )


@pytest.mark.parametrize("seed", range(4))
def test_reuse_is_that_of_a_real_cache_to_within_one_prompt(seed):
    chance, prompts = random.Random(seed), []
    for number in range(300):
        stem = chance.choice(prompts)[: chance.randrange(6)] if prompts else []
        prompts.append([*stem, *(((number, n), 10) for n in range(chance.randint(1, 3)))])

    def real_hits(capacity):
        cache, hits = OrderedDict(), []
        for pieces in prompts:
            hits.append(10 * next((n for n, it in enumerate(pieces) if it not in cache), len(pieces)))
            for piece in reversed(pieces):
                cache[piece] = cache.pop(piece, None)
            while 10 * len(cache) > capacity:
                cache.popitem(last=False)
        return np.array(hits)

    reuse = find_reuse(prompts)
    assert (reuse.within(math.inf) == real_hits(math.inf)).all()
    for capacity in (100, 500, 2000):
        assert (real_hits(capacity - 80) <= reuse.within(capacity)).all()
        assert (reuse.within(capacity) <= real_hits(capacity)).all()


def test_slow_tools_push_agents_out_of_the_hot_tier_and_a_warm_one_catches_them():
    def outcome(tool_seconds, warm):
        traffic = poisson(0.2, 20_000, 100, 300, JobTurns(5, tool_seconds, 100))
        return simulate(CandidateLayout(RoleLayout(FOUR, 1)), traffic, STORAGE._replace(warm=warm))

    quick, slow, caught = outcome(1, 0), outcome(600, 0), outcome(600, 2**42)
    assert quick.hits == pytest.approx((0.79, 0, 0), abs=0.01)
    assert sum(slow.hits) < 0.1
    assert sum(caught.hits) == pytest.approx(quick.hits[0]) and caught.hits[1] > 0.7
    assert np.median(quick.ttft) < np.median(caught.ttft) < np.median(slow.ttft)


@pytest.mark.parametrize(("seed", "rate", "tpot"), [(0, 3, 0.03), (1, 20, 0.015), (2, 40, 0.011)])
def test_what_a_search_finds_meets_the_slo_and_no_smaller_pool_does(seed, rate, tpot):
    traffic, slo = varied(seed, rate, 800), LatencySlo(1.5, tpot)
    classes = [replica_sizes(replica(device=name), 7000, 256) for name in ("nvidia-h100", "nvidia-b200")]
    found = LayoutSearch(traffic, slo, STORAGE, 256).run(classes, lambda _: None)

    def meets(layout):
        return share_met(simulate(layout, traffic, STORAGE), slo) >= SLO_SHARE

    assert {it.layout.kind for it in found} == {"one pool", "split", "split across kinds"}
    assert all(meets(it.layout) for it in found)
    costs = [it.layout.dollars_per_hour for it in found]
    assert costs == sorted(costs)
    best = min(it.layout.dollars_per_hour for it in found if not it.layout.prefill)
    for size in (it for sizes in classes for it in sizes if it.count <= 8):
        fewer = math.ceil(best / size.device.price / size.count) - 1
        assert not (fewer and meets(CandidateLayout(RoleLayout(size, fewer))))


def test_lower_tiers_hold_more_agents_and_each_is_slower():
    agent, storage = AgentProfile(50_000, 500, 200, 10), STORAGE._replace(warm=2**39, cold=2**42)
    hot, warm, cold = capacities([FOUR], 9, agent, lambda _: storage)
    each = 50_000 * 327_680
    assert hot.agents == 2 * ((0.9 * 4 * 80 * 2**30 - FOUR.weight_bytes) // each)
    assert (warm.agents - hot.agents, cold.agents - warm.agents) == (2 * (2**39 // each), 2 * (2**42 // each))
    assert hot.turn_seconds == pytest.approx(10 + 200 * hot.tpot, rel=0.01)
    assert hot.turn_seconds < warm.turn_seconds < cold.turn_seconds
    assert cold.limit == "restoring KV"
    assert cold.turn_seconds == pytest.approx(2**42 / 5e9, rel=0.02)


@pytest.mark.parametrize(
    "layout",
    [CandidateLayout(RoleLayout(FOUR, 1)), CandidateLayout(RoleLayout(FOUR, 1), RoleLayout(FOUR, 1))],
    ids=str,
)
def test_short_prompts_share_steps(layout):
    assert simulate(layout, poisson(300, 16, 4), STORAGE).ttft.max() < 0.3
