"""Computes throughput and latency figures from request records. Times are in seconds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tercet.bench.request import RequestRecord
from tercet.common.slo import LatencySlo


@dataclass(frozen=True)
class Percentiles:
    """The mean and percentiles of one kind of latency."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class BenchSummary:
    """The figures of one or more runs. Latencies and token counts cover only requests that succeeded."""

    requests: int
    failed: int
    unfinished: int
    """Requests still running when the run was stopped. They are not counted in `requests`."""
    short: int
    """Answers with fewer tokens than were asked for."""
    without_usage: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    tokens_per_second: float
    """Output tokens over wall time."""
    tokens_per_second_per_user: float | None
    """One over the mean TPOT."""
    ttft: Percentiles | None
    tpot: Percentiles | None
    gap: Percentiles | None
    """Between chunks with text, over all requests."""
    latency: Percentiles | None
    within_slo: float | None
    """The share of `requests` that succeeded within both SLOs."""


def percentiles(values: Iterable[float | None]) -> Percentiles | None:
    known = np.fromiter((value for value in values if value is not None), float)
    if not known.size:
        return None
    return Percentiles(float(known.mean()), *map(float, np.percentile(known, (50, 90, 99, 100))))


def wall_time(records: Sequence[RequestRecord]) -> float:
    """From the first arrival to the last end."""
    ends = [record.ended for record in records if record.ended is not None]
    return max(ends) - min(record.arrival for record in records) if ends else 0.0


def summarize(
    records: Sequence[RequestRecord], slo: LatencySlo | None = None, seconds: float | None = None
) -> BenchSummary:
    """To pool several runs, pass all their records, and the sum of their wall times as `seconds`."""
    ended = [record for record in records if record.ended is not None]
    good = [record for record in ended if record.ok]
    seconds = wall_time(records) if seconds is None else seconds
    output_tokens = sum(record.output_tokens for record in good)
    tpot = percentiles(record.tpot or None for record in good)  # An answer that came in one piece has none.
    return BenchSummary(
        requests=len(ended),
        failed=len(ended) - len(good),
        unfinished=len(records) - len(ended),
        short=sum(record.has_usage and record.output_tokens < record.asked_tokens for record in good),
        without_usage=sum(not record.has_usage for record in good),
        errors=dict(Counter(record.error for record in ended if record.error is not None).most_common()),
        seconds=seconds,
        prompt_tokens=sum(record.prompt_tokens for record in good),
        cached_tokens=sum(record.cached_tokens for record in good),
        output_tokens=output_tokens,
        requests_per_second=len(good) / seconds if seconds else 0.0,
        tokens_per_second=output_tokens / seconds if seconds else 0.0,
        tokens_per_second_per_user=1 / tpot.mean if tpot and tpot.mean else None,
        ttft=percentiles(record.ttft for record in good),
        tpot=tpot,
        gap=percentiles(after - before for record in good for before, after in pairwise(record.chunks)),
        latency=percentiles(record.ended - record.arrival for record in good if record.ended is not None),
        within_slo=sum(record.meets(slo) for record in ended) / len(ended) if slo and ended else None,
    )
