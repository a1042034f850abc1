"""Takes the servers through a plan. One is loaded at a time, and their order is reversed after each round,
so that a machine that drifts treats them alike."""

import secrets
from collections.abc import Sequence

from tercet.bench.client import BenchClient
from tercet.bench.goodput import GoodputSearch, all_miss_alone, misses_allowed, run_trial
from tercet.bench.monitor import ClientOverhead, monitor_run
from tercet.bench.plan import BenchPlan
from tercet.bench.request import RequestRecord
from tercet.bench.results import LevelResult, TargetResult, level_text
from tercet.bench.senders import run_concurrent
from tercet.bench.workloads import uniform_requests
from tercet_core.runtime.logs import printable

_WARM_UP_USERS = 4
_WARM_UP_PROMPT_TOKENS = 128
_WARM_UP_OUTPUT_TOKENS = 8


async def measure(plan: BenchPlan, curves: Sequence[TargetResult]) -> None:
    """Adds to `curves` as it goes."""
    for curve in curves:
        await _warm_up(plan, curve)
    await (_search if plan.settings.goodput_trials else _sweep)(plan, list(curves))


async def _warm_up(plan: BenchPlan, curve: TargetResult) -> None:
    """One request alone and a few together, with prompts that no run has, whatever the seed."""
    lengths = plan.trace.entries[0] if plan.trace else plan.settings
    prompt_tokens = min(lengths.prompt_tokens, _WARM_UP_PROMPT_TOKENS)
    output_tokens = min(lengths.output_tokens, _WARM_UP_OUTPUT_TOKENS)
    records: list[RequestRecord] = []
    async with (
        BenchClient(curve.server, plan.settings.timeout) as client,
        monitor_run(
            f"{printable(curve.server.name)}, warming up", records, 1 + _WARM_UP_USERS, ClientOverhead()
        ),
    ):
        for users in (1, _WARM_UP_USERS):
            requests = uniform_requests(secrets.token_hex(), users, prompt_tokens, output_tokens)
            await run_concurrent(client, requests, users, records)


async def _sweep(plan: BenchPlan, curves: list[TargetResult]) -> None:
    settings = plan.settings
    total, done = len(settings.levels) * settings.rounds * len(curves), 0
    for level in settings.levels:
        for run in range(settings.rounds):
            for curve in curves:
                done += 1
                await _run(plan, curve, level, run, f"run {done} of {total}")
            curves.reverse()


async def _search(plan: BenchPlan, curves: list[TargetResult]) -> None:
    settings = plan.settings
    for trial in range(1, settings.goodput_trials + 1):
        for curve in curves:
            search = curve.search = curve.search or GoodputSearch(settings.levels[0], settings.goodput_trials)
            if curve.misses_alone or (rate := search.next_rate()) is None:
                continue
            point = await _run(plan, curve, rate, "trial", f"trial {trial} of at most {search.max_trials}")
            search.add(rate, bool(point.passed))
            if search.passed is None:
                curve.misses_alone = await _no_rate_can_pass(plan, curve, rate)
        curves.reverse()


async def _no_rate_can_pass(plan: BenchPlan, curve: TargetResult, rate: float) -> bool:
    """Each halving doubles a trial's time, so a search that cannot succeed would take hours to run out."""
    too_many = misses_allowed(plan.count(rate)) + 1
    records: list[RequestRecord] = []
    async with (
        BenchClient(curve.server, plan.settings.timeout) as client,
        monitor_run(
            f"{printable(curve.server.name)}, the longest requests alone", records, too_many, ClientOverhead()
        ),
    ):
        return await all_miss_alone(client, plan.heaviest(too_many, rate), plan.settings.slo, records)


async def _run(plan: BenchPlan, curve: TargetResult, level: float, run: object, stage: str) -> LevelResult:
    settings, count = plan.settings, plan.count(level)
    point = curve.points.setdefault(level, LevelResult(level))
    records: list[RequestRecord] = []
    point.runs.append(records)
    label = f"{stage}: {printable(curve.server.name)}, {settings.unit} {level_text(level)}"
    async with (
        BenchClient(curve.server, settings.timeout) as client,
        monitor_run(label, records, count, point.effort),
    ):
        if curve.search:
            point.passed, _ = await run_trial(client, plan.requests(level, run), count, settings.slo, records)
        else:
            await plan.drive(client, level, run, records)
    return point
