"""A pool at its peak, then under ten times that load, then after the burst."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from statistics import median

import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best
from compare.run import BenchRun, RowError
from tercet.bench.request import RequestRecord
from tercet.bench.senders import run_arrivals, run_concurrent
from tercet.bench.workloads import poisson, uniform_requests
from tercet_core.runtime.open_files import raise_open_file_limit

_PROMPT, _OUTPUT = 192, 48
_USERS = 64
_QUEUES = {"the default queue": {}, "queue.requests: 64": {"requests": 64}}


@dataclass
class _OverloadRun:
    """What was measured before, during and after one burst."""

    peak: list[float] = field(default_factory=list)
    """Requests a second, before the burst and after it."""
    ttft: list[float] = field(default_factory=list)
    burst: list[RequestRecord] = field(default_factory=list)
    rate: float = 0.0
    megabytes: list[float] = field(default_factory=list)
    backlog_seconds: float = 0.0


def measure(run: BenchRun) -> Iterator[Measurement]:
    raise_open_file_limit()
    for name, queue in _QUEUES.items():
        with servers.tercet(run, {**servers.SPLIT, "gateway": {"queue": queue}}) as pool:
            result = uvloop.run(_overload(pool, seconds=6 if run.quick else 60))
        work, refused = f"Ten times capacity, {name}", [it for it in result.burst if not it.ok]
        if others := [it.error for it in refused if "429" not in (it.error or "")]:
            raise RowError(f"a request failed: {others[0]}")
        rates = {TERCET: [result.rate], "its peak": [sum(result.peak) / 2]}
        yield against_best(
            f"{work}: completed", "requests/s", rates, Target(0.9), details={"peak": result.peak}
        )
        if refused:
            waits = [1000 * (it.ended - it.sent) for it in refused if it.ended]
            details = {"refused": len(refused), "sent": len(result.burst)}
            yield Measurement(f"{work}: median time to a 429", "ms", median(waits), details=details)
        middle, last = result.megabytes[len(result.megabytes) // 2], result.megabytes[-1]
        sizes = {TERCET: [last], "halfway": [middle]}
        yield against_best(f"{work}: memory at the end", "MB", sizes, lower_is_better=True)
        yield Measurement(f"{work}: until the backlog has gone", "s", result.backlog_seconds)
        before, after = ([1000 * it] for it in result.ttft)
        yield against_best(
            f"{work}: TTFT then", "ms", {TERCET: after, "before": before}, lower_is_better=True
        )


async def _overload(pool: servers.Server, seconds: int) -> _OverloadRun:
    result = _OverloadRun()
    async with pool.client() as client:

        async def measure_without_overload(when: str) -> None:
            alone = await run_concurrent(client, uniform_requests(("alone", when), 9, _PROMPT, 2), 1)
            result.ttft.append(median(it.ttft or 0 for it in alone))
            began = time.perf_counter()
            requests = uniform_requests(("peak", when), 100_000, _PROMPT, _OUTPUT)
            in_time = takewhile(lambda _: time.perf_counter() < began + seconds / 3, requests)
            records = await run_concurrent(client, in_time, _USERS // 2)
            result.peak.append(_completed(records, began + seconds / 12, began + seconds / 3))

        await measure_without_overload("before")
        rate, began = 10 * result.peak[0], time.perf_counter()
        count = round(rate * seconds)
        requests = poisson(0, uniform_requests("burst", count, _PROMPT, _OUTPUT), count, rate)
        burst = asyncio.create_task(run_arrivals(client, requests, result.burst))
        while time.perf_counter() < began + seconds:
            await asyncio.sleep(1)
            result.megabytes.append(sum(it.memory_info().rss for it in pool.processes()) / 1e6)
        await burst
        result.backlog_seconds = time.perf_counter() - began - seconds
        result.rate = _completed(result.burst, began + seconds / 12, began + seconds)
        await measure_without_overload("after")
    return result


def _completed(records: Sequence[RequestRecord], start: float, end: float) -> float:
    return sum(it.ok and start <= (it.ended or 0) < end for it in records) / (end - start)
