"""Goodput: the highest request rate at which 90% of requests meet both SLOs.

`GoodputSearch` decides which rate to try and does no I/O, so several searches can alternate:

    while (rate := search.next_rate()) is not None:
        passed, records = await run_trial(client, requests_at(rate), count, slo)
        search.add(rate, passed)
"""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from tercet.bench.client import BenchClient
from tercet.bench.prompts import random_tokens
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.senders import run_arrivals
from tercet.common.arguments import LatencySlo

PERCENT_WITHIN = 90
_PRECISION = 0.1
_CHECK_SECONDS = 0.1


@dataclass
class GoodputSearch:
    """A search that doubles or halves the rate until one trial passes and one fails, then bisects."""

    start: float
    max_trials: int = 8
    trials: list[tuple[float, bool]] = field(default_factory=list)

    @property
    def passed(self) -> float | None:
        """The goodput is at least this. None if no trial passed."""
        return max((rate for rate, passed in self.trials if passed), default=None)

    @property
    def failed(self) -> float | None:
        """The goodput is below this. None if no trial failed."""
        return min((rate for rate, passed in self.trials if not passed), default=None)

    def add(self, rate: float, passed: bool) -> None:
        self.trials.append((rate, passed))

    def next_rate(self) -> float | None:
        low, high = self.passed, self.failed
        if len(self.trials) >= self.max_trials:
            return None
        if low is None:
            return self.start if high is None else high / 2
        if high is None:
            return low * 2
        return math.sqrt(low * high) if high > low * (1 + _PRECISION) else None

    def describe(self) -> str:
        low, high = self.passed, self.failed
        if low is None:
            return "not measured" if high is None else f"below {high:.3g} requests/s (no trial passed)"
        if high is None:
            return f"at least {low:.3g} requests/s (no trial failed)"
        return f"{low:.3g} requests/s ({high:.3g} failed)"


def has_missed(record: RequestRecord, slo: LatencySlo, now: float) -> bool:
    """Whether a request, ended or not, can no longer meet the SLOs."""
    if record.ended is not None:
        return not record.meets(slo)
    if not record.chunks:
        return now - record.arrival > slo.ttft
    # Assume that all the requested tokens come. With fewer, the TPOT would only be worse.
    latest = record.chunks[-1] if len(record.chunks) >= record.asked_tokens else now
    too_slow = record.asked_tokens > 1 and latest - record.chunks[0] > slo.tpot * (record.asked_tokens - 1)
    return too_slow or record.chunks[0] - record.arrival > slo.ttft


def misses_allowed(count: int) -> int:
    return count * (100 - PERCENT_WITHIN) // 100


async def run_trial(
    client: BenchClient,
    requests: Iterable[BenchRequest],
    count: int,
    slo: LatencySlo,
    records: list[RequestRecord] | None = None,
) -> tuple[bool, list[RequestRecord]]:
    """Whether enough of `count` timed requests meet the SLOs. It stops as soon as too many have missed."""
    records = [] if records is None else records
    run = asyncio.create_task(run_arrivals(client, requests, records))
    try:
        while True:
            await asyncio.wait([run], timeout=_CHECK_SECONDS)
            now = time.perf_counter()
            if sum(has_missed(record, slo, now) for record in records) > misses_allowed(count):
                break
            if run.done():
                return True, run.result()
    finally:
        run.cancel()
        await asyncio.wait([run])
    if run.cancelled():
        # Send one short request, which queues behind the abandoned ones, so the next trial starts idle.
        await client.send(BenchRequest(random_tokens(now, 8), 1))
    return False, records
