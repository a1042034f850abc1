"""The Mooncake trace over four workers: routed by cache and load, and in turn to four pools of one worker."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from statistics import mean
from typing import Any

import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best, at_most
from compare.probes import complete, metrics_url, require_success, totals
from compare.run import BenchRun
from tercet.bench.prompts import random_tokens
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.senders import run_arrivals
from tercet.bench.summary import percentiles
from tercet.bench.workloads import trace_requests
from tercet.common.traces.reader import read_trace
from tercet.common.traces.trace import TrafficTrace
from tercet_proto.keys import PAGE_TOKENS, page_keys

WORKERS, PAGES = 4, 256
_SCALE = 1 / 16
"""A block of the trace is then a page."""
_ONE_IN, _QUICK_ONE_IN = 24, 1000
LOAD = 0.6
"""The share of the two cores that reading every prompt in full would take."""
_IN_TURN = "round robin"


def measure(run: BenchRun) -> Iterator[Measurement]:
    trace = sample_trace(run)
    tokens = sum(entry.prompt_tokens for entry in trace.entries)
    with servers.tercet(run, _spec(run, WORKERS)) as pool:
        pace = (
            min(complete(pool, random_tokens(it, 1024))["timings"]["ttft_ms"] for it in range(WORKERS))
            / 1024e3
        )
        requests = list(trace_requests(trace, 0, trace.entries[-1].arrival / (tokens * pace / 2 / LOAD)))
        urls = [metrics_url(pool, f"decode-{number}") for number in range(WORKERS)]
        before = [totals(url, kind="computed") for url in urls]
        sides = {TERCET: replay([pool], requests)}
        work = [
            sum((totals(url, kind="computed") - old).values()) for url, old in zip(urls, before, strict=True)
        ]
    with ExitStack() as stack:
        pools = [stack.enter_context(servers.tercet(run, _spec(run, 1))) for _ in range(WORKERS)]
        sides[_IN_TURN] = replay(pools, requests)
    hits = {name: [100 * sum(it.cached_tokens for it in records) / tokens] for name, records in sides.items()}
    one = {TERCET: hits[TERCET], "one cache": [100 * one_cache_hits(requests, WORKERS * PAGES) / tokens]}
    details = {"requests": len(requests), "prompt_tokens": tokens, "seconds": requests[-1].arrival}
    yield against_best("Mooncake, 4 workers: hit rate", "% of tokens", one, Target(0.9), details=details)
    yield against_best("Mooncake, 4 workers: hit rate", "% of tokens", hits)
    for figure in ("mean", "p90"):
        ttfts = {
            name: [1000 * getattr(percentiles(it.ttft for it in side), figure)]
            for name, side in sides.items()
        }
        yield against_best(
            f"Mooncake, 4 workers: {figure} TTFT", "ms", ttfts, Target(1), lower_is_better=True
        )
    busiest = Measurement("Mooncake, 4 workers: the busiest's work", "× the mean", max(work) / mean(work))
    yield replace(busiest, target=at_most(1.25), details={"computed_tokens": work})


def sample_trace(run: BenchRun) -> TrafficTrace:
    trace = conversations(read_trace(run.peer("mooncake")), _QUICK_ONE_IN if run.quick else _ONE_IN)
    return trace.fitted(servers.CONTEXT, _SCALE)


def conversations(trace: TrafficTrace, one_in: int) -> TrafficTrace:
    """Whole conversations, so that reuse is kept. The second block identifies a conversation."""
    return TrafficTrace([entry for entry in trace.entries if entry.blocks[:2][-1] % one_in == 0])


def one_cache_hits(requests: Sequence[BenchRequest], pages: int) -> int:
    """The tokens that one LRU cache would find, if requests took no time and answers no room."""
    cache: OrderedDict[bytes, None] = OrderedDict()
    hits = 0
    for request in requests:
        assert isinstance(request.prompt, list)
        keys = page_keys(b"", request.prompt[:-1])
        hits += next((number for number, key in enumerate(keys) if key not in cache), len(keys))
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > pages:
            cache.popitem(last=False)
    return hits * PAGE_TOKENS


def _spec(run: BenchRun, replicas: int) -> dict[str, Any]:
    size = PAGES * PAGE_TOKENS * run.size.kv_bytes_per_token
    decode = {"replicas": replicas, "threads": 1, "kvCache": {"hot": {"size": str(size)}}}
    return {"prefill": {"replicas": 0}, "decode": decode, "gateway": {"queue": {"maxWait": "1h"}}}


def replay(pools: Sequence[servers.Server], requests: Sequence[BenchRequest]) -> list[RequestRecord]:
    """The requests go to the pools in turn."""

    async def send() -> list[list[RequestRecord]]:
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(it.client()) for it in pools]
            shares = (run_arrivals(it, requests[first :: len(pools)]) for first, it in enumerate(clients))
            return await asyncio.gather(*shares)

    records = [record for share in uvloop.run(send()) for record in share]
    require_success(records)
    return records
