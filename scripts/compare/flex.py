"""Interactive requests alone, and then over a flex backlog of ten times what the hot tier holds."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best
from compare.probes import metrics_url, totals
from compare.run import BenchRun, RowError
from tercet.bench.request import RequestRecord
from tercet.bench.senders import run_arrivals, run_concurrent
from tercet.bench.workloads import poisson, uniform_requests

_PROMPT, _OUTPUT, _FLEX_OUTPUT = 192, 48, 192
_CAPACITY = 16
_BACKLOG = 10 * _CAPACITY
_SLO = {"ttft": 0.5, "tpot": 0.03}
_SETTLE_SECONDS = 5


def measure(run: BenchRun) -> Iterator[Measurement]:
    size = _CAPACITY * (_PROMPT + _FLEX_OUTPUT) * run.size.kv_bytes_per_token
    cache = {"hot": {"size": str(size)}, "warm": {"size": str(size)}}
    slo = {name: f"{seconds * 1000:.0f}ms" for name, seconds in _SLO.items()}
    count = 4 if run.quick else 60
    for layout, spec in (("split", servers.SPLIT), ("unsplit", servers.TOGETHER)):
        with servers.tercet(
            run, {**spec, "slo": slo, "decode": {**spec["decode"], "kvCache": cache}}
        ) as pool:
            alone, loaded, busy, rate = uvloop.run(_both(pool, count))
        for name, seconds in _SLO.items():
            ours, unloaded = (1000 * _p95(records, name) for records in (loaded, alone))
            measurement = against_best(
                f"Flex backlog, {layout}: interactive p95 {name.upper()}",
                "ms",
                {TERCET: [ours], "no backlog": [unloaded]},
                lower_is_better=True,
            )
            yield replace(
                measurement, target=Target(round(1.25 * max(1000 * seconds, unloaded), 1), "value", True)
            )
        yield Measurement(
            f"Flex backlog, {layout}: decode is busy", "% of the time", 100 * busy, Target(90, "value")
        )
        yield Measurement(f"Flex backlog, {layout}: flex work on decode", "tokens/s", rate)


async def _both(
    pool: servers.Server, count: int
) -> tuple[list[RequestRecord], list[RequestRecord], float, float]:
    async def interactive(seed: str) -> list[RequestRecord]:
        return await run_arrivals(
            client, poisson(0, uniform_requests(seed, count, _PROMPT, _OUTPUT), count, 1)
        )

    url, flex_records = metrics_url(pool, "decode"), list[RequestRecord]()
    jobs = uniform_requests("flex", 100 * _BACKLOG, _PROMPT, _FLEX_OUTPUT)
    flex = (replace(job, sampling={"service_tier": "flex"}) for job in jobs)
    async with pool.client() as client:
        alone = await interactive("alone")
        backlog = asyncio.create_task(run_concurrent(client, flex, _BACKLOG, flex_records))
        await asyncio.sleep(min(count, _SETTLE_SECONDS))
        before, began = totals(url), time.monotonic()
        loaded = await interactive("loaded")
        grown, seconds = totals(url) - before, time.monotonic() - began
        backlog.cancel()
        await asyncio.wait([backlog])
    if errors := [record.error for record in (*alone, *loaded, *flex_records) if record.error]:
        raise RowError(f"a request failed: {errors[0]}")
    busy, flex_tokens = grown["tercet_worker_step_seconds_sum"], grown["tercet_worker_flex_tokens_total"]
    return alone, loaded, busy / seconds, flex_tokens / seconds


def _p95(records: list[RequestRecord], name: str) -> float:
    return float(np.percentile([it for record in records if (it := getattr(record, name))], 95))
