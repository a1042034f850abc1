"""Runs a plan against the servers, one server at a time.

The servers' order is reversed after each round, so that drift in the machine's speed affects all alike.
"""

import asyncio
import secrets
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tercet.bench.client import BenchClient
from tercet.bench.goodput import GoodputSearch, misses_allowed, run_trial
from tercet.bench.plan import BenchPlan
from tercet.bench.request import RequestRecord
from tercet.bench.senders import run_concurrent
from tercet.bench.summary import ClientOverhead, LevelResult, TargetResult
from tercet.bench.workloads import uniform_requests
from tercet_core.runtime.logs import printable

_TICK_SECONDS = 0.05
_DRAW_SECONDS = 0.5
_WARM_UP_USERS = 4
_WARM_UP_PROMPT_TOKENS = 128
_WARM_UP_OUTPUT_TOKENS = 8


async def measure(plan: BenchPlan, results: Sequence[TargetResult]) -> None:
    """Adds to `results` as it goes."""
    for result in results:
        await _warm_up(plan, result)
    await (_search if plan.settings.goodput_trials else _sweep)(plan, list(results))


async def _warm_up(plan: BenchPlan, result: TargetResult) -> None:
    """Sends one request alone and then a few together, with random prompts that no run will repeat."""
    lengths = plan.trace.entries[0] if plan.trace else plan.settings
    prompt_tokens = min(lengths.prompt_tokens, _WARM_UP_PROMPT_TOKENS)
    output_tokens = min(lengths.output_tokens, _WARM_UP_OUTPUT_TOKENS)
    records: list[RequestRecord] = []
    async with (
        BenchClient(result.server, plan.settings.timeout) as client,
        monitor_run(f"{result.server.name}, warming up", records, 1 + _WARM_UP_USERS, ClientOverhead()),
    ):
        for users in (1, _WARM_UP_USERS):
            requests = uniform_requests(secrets.token_hex(), users, prompt_tokens, output_tokens)
            await run_concurrent(client, requests, users, records)


async def _sweep(plan: BenchPlan, results: list[TargetResult]) -> None:
    settings = plan.settings
    total, done = len(settings.levels) * settings.rounds * len(results), 0
    for level in settings.levels:
        for run in range(settings.rounds):
            for result in results:
                done += 1
                await _run(plan, result, level, run, f"run {done} of {total}")
            results.reverse()


async def _search(plan: BenchPlan, results: list[TargetResult]) -> None:
    settings, trials = plan.settings, plan.settings.goodput_trials
    for trial in range(1, trials + 1):
        for result in results:
            search = result.search = result.search or GoodputSearch(settings.levels[0], trials)
            if result.misses_alone or (rate := search.next_rate()) is None:
                continue
            point = await _run(plan, result, rate, "trial", f"trial {trial} of at most {trials}")
            search.add(rate, bool(point.passed))
            if search.passed is None:
                result.misses_alone = await _no_rate_can_pass(plan, result, rate)
        results.reverse()


async def _no_rate_can_pass(plan: BenchPlan, result: TargetResult, rate: float) -> bool:
    """Whether too many requests miss the SLOs even alone. If so, ever slower trials would waste hours."""
    too_many = misses_allowed(plan.count(rate)) + 1
    records: list[RequestRecord] = []
    async with (
        BenchClient(result.server, plan.settings.timeout) as client,
        monitor_run(f"{result.server.name}, the longest requests alone", records, too_many, ClientOverhead()),
    ):
        for request in plan.heaviest(too_many, rate):
            passed, sent = await run_trial(client, [request], 1, plan.settings.slo)
            records += sent
            if passed:
                return False
    return True


async def _run(plan: BenchPlan, result: TargetResult, level: float, run: object, stage: str) -> LevelResult:
    settings, count = plan.settings, plan.count(level)
    point = result.points.setdefault(level, LevelResult(level))
    records: list[RequestRecord] = []
    point.runs.append(records)
    label = f"{stage}: {result.server.name}, {settings.unit} {point.label}"
    async with (
        BenchClient(result.server, settings.timeout) as client,
        monitor_run(label, records, count, point.overhead),
    ):
        if result.search:
            point.passed, _ = await run_trial(client, plan.requests(level, run), count, settings.slo, records)
        else:
            await plan.drive(client, level, run, records)
    return point


@asynccontextmanager
async def monitor_run(
    label: str, records: Sequence[RequestRecord], total: int, overhead: ClientOverhead
) -> AsyncIterator[None]:
    """Draws the progress bar during a run, and measures whether this process keeps up with the load."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[failed]}", style="red"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
    )
    task = bar.add_task(printable(label), total=total, failed="")
    shown = sys.stderr.isatty()

    async def tick() -> None:
        drawn = time.perf_counter()
        while True:
            due = time.perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            overhead.lags.append(max(0.0, time.perf_counter() - due))
            if shown and due - drawn > _DRAW_SECONDS:
                drawn = due
                ended = sum(record.ended is not None for record in records)
                failed = sum(record.error is not None for record in records)
                bar.update(task, completed=ended, failed=f"{failed} failed" if failed else "", refresh=True)

    if shown:
        bar.start()
    ticker = asyncio.create_task(tick())
    start, cpu_start = time.perf_counter(), time.thread_time()
    try:
        yield
    finally:
        overhead.seconds += time.perf_counter() - start
        overhead.cpu_seconds += time.thread_time() - cpu_start
        ticker.cancel()
        if shown:
            bar.stop()
