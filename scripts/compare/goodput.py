"""Goodput on the Azure conversation trace: the highest rate at which 90% of requests meet both SLOs.

The workload and the SLOs follow from the rules below, and not from how any server did on the trace.
"""

import asyncio
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from compare import peer_settings
from compare.load import ServerSet, check
from compare.measurement import Measurement, Target
from compare.run import BenchRun
from compare.servers import CONTEXT, SPLIT, TOGETHER
from tercet.bench.client import BenchClient
from tercet.bench.goodput import GoodputSearch, has_missed, misses_allowed
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.summary import summarize
from tercet.bench.workloads import trace_requests, uniform_requests
from tercet.common.arguments import LatencySlo
from tercet.common.traces.reader import read_trace
from tercet.common.traces.trace import TrafficTrace
from tercet_core.models.files import weight_files

REQUESTS = 40
"""Consecutive ones from the middle of the trace, with their recorded spacing."""
SCALE = 1 / 16
"""Prompts and answers shrink alike, so that a trial takes seconds on two cores."""
BASE_SLO = LatencySlo(ttft=1.5, tpot=0.060)
"""Three times what an unloaded llama.cpp takes for SmolLM2-135M on two Zen 3 cores: 0.5 s for the scaled
trace's 90th-percentile prompt (171 tokens at 339 a second), and 20 ms a token."""
BASE_WEIGHT_BYTES = 269e6
"""SmolLM2-135M's. A larger model's SLOs grow with its weights."""

LAYOUTS = {"Tercet, 1 prefill + 1 decode core": SPLIT, "Tercet, prefill.replicas: 0": TOGETHER}
_MAX_TRIALS = 12
_CHECK_SECONDS = 0.1


def measure(run: BenchRun) -> Iterator[Measurement]:
    trace = excerpt(read_trace(run.peer("trace")), 10 if run.quick else REQUESTS)
    slo = slo_for(sum(file.stat().st_size for file in weight_files(run.folder)))
    with ServerSet(run) as group:
        for name, spec in LAYOUTS.items():
            group.add_tercet(spec, name=name)
        group.add_llama(peer_settings.LLAMA_TRACE)
        group.add_vllm()
        group.warm_up(4)
        # Where a search starts decides only how long it takes.
        searches = {
            name: GoodputSearch((4 if name in LAYOUTS else 2) / slo.ttft, 2 if run.quick else _MAX_TRIALS)
            for name in group.names
        }
        trials: dict[str, list[dict[str, Any]]] = {name: [] for name in searches}
        while rates := next_rates(searches):
            for name, rate in rates.items():
                requests = list(trace_requests(trace, group.seed(name), rate / (trace.rate or rate)))
                passed, records = group.turn(name, partial(_trial, requests=requests, slo=slo))
                check(name, requests, records, failures_count=True)
                searches[name].add(rate, passed)
                print(f"  {rate:.2f}/s {'passed' if passed else 'failed'}: {name}", file=sys.stderr)
                trials[name].append({"rate": rate, "passed": passed, **asdict(summarize(records, slo))})
        details = {"slo": asdict(slo), "requests": len(trace.entries), "scale": SCALE, "trials": trials}
        yield from findings(searches, slo, details | group.details())


def excerpt(trace: TrafficTrace, count: int) -> TrafficTrace:
    first = max((len(trace.entries) - count) // 2, 0)
    entries = trace.entries[first : first + count]
    return TrafficTrace([replace(it, arrival=it.arrival - entries[0].arrival) for it in entries]).fitted(
        CONTEXT, SCALE
    )


def slo_for(weight_bytes: int) -> LatencySlo:
    size = round(weight_bytes / BASE_WEIGHT_BYTES, 1) or 0.1
    return LatencySlo(BASE_SLO.ttft * size, BASE_SLO.tpot * size)


def next_rates(searches: Mapping[str, GoodputSearch]) -> dict[str, float]:
    """A peer that has failed at a rate that another peer passed cannot be the best, and is tried no more."""
    best = max((it.passed or 0 for name, it in searches.items() if name not in LAYOUTS), default=0)
    return {
        name: rate
        for name, it in searches.items()
        if (name in LAYOUTS or it.failed is None or it.failed > best) and (rate := it.next_rate())
    }


def findings(
    searches: Mapping[str, GoodputSearch], slo: LatencySlo, details: Mapping[str, Any]
) -> Iterator[Measurement]:
    """A line for each of Tercet's layouts. The target is for the better, as it is against the better peer."""
    rates = {name: search.passed or 0.0 for name, search in searches.items()}
    peer = max((name for name in rates if name not in LAYOUTS), key=rates.__getitem__, default=None)
    details = {"goodput": {name: search.describe() for name, search in searches.items()}, **details}
    for name in LAYOUTS:
        work = f"Goodput at {slo.ttft:.3g} s and {slo.tpot * 1000:.0f} ms{name.removeprefix('Tercet')}"
        target = Target(3) if name == max(LAYOUTS, key=rates.__getitem__) else None
        measurement = Measurement(work, "requests/s", rates[name], target, details=details)
        if peer:
            # A peer whose search did not close has no known goodput to divide by.
            known = searches[peer].passed and searches[peer].failed
            ratio = rates[name] / rates[peer] if known else None
            label = peer if known else f"{peer}: {searches[peer].describe()}"
            measurement = replace(measurement, peer=label, peer_value=searches[peer].passed, ratio=ratio)
        yield measurement


async def _trial(
    client: BenchClient, requests: Sequence[BenchRequest], slo: LatencySlo
) -> tuple[bool, list[RequestRecord]]:
    """Sends each request at its time, but skips ahead while the server has nothing to do.

    That changes no latency, and makes a trial at a low rate no longer than its work.
    """
    records: list[RequestRecord] = []
    running: set[asyncio.Task[RequestRecord]] = set()
    start = time.perf_counter()
    while running or len(records) < len(requests):
        now, wait = time.perf_counter(), _CHECK_SECONDS
        if sum(has_missed(record, slo, now) for record in records) > misses_allowed(len(requests)):
            break
        if len(records) < len(requests):
            request = requests[len(records)]
            if not running:
                start = min(start, now - request.arrival)
            if (left := request.arrival - (now - start)) <= 1e-6:
                records.append(RequestRecord(start + request.arrival, request.output_tokens))
                running.add(asyncio.create_task(client.send(request, records[-1])))
                continue
            wait = min(wait, left)
        _, running = await asyncio.wait(running, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
    if running:
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        await client.send(next(uniform_requests(now, 1, 8, 1)))  # Waits behind the abandoned work.
    return sum(record.meets(slo) for record in records) >= len(requests) - misses_allowed(
        len(requests)
    ), records
