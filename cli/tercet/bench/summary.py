"""A benchmark's results, and the throughput and latency figures computed from them. Times are in seconds.

The results are consistent at every moment, so a stopped run can be reported.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from tercet.bench.client import BenchTarget
from tercet.bench.goodput import GoodputSearch
from tercet.bench.request import RequestRecord
from tercet.common.arguments import LatencySlo
from tercet_core.runtime.logs import printable

_MAX_CPU = 0.7
_MAX_LAG_SECONDS = 0.01
_MAX_NAME_CHARACTERS = 80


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


@dataclass
class ClientOverhead:
    """This process's own CPU use and timer lag during the runs of one level."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    lags: list[float] = field(default_factory=list)
    """How late each timer fired. Timestamps and requests are late by about as much."""

    @property
    def cpu_share(self) -> float:
        return self.cpu_seconds / self.seconds if self.seconds else 0.0

    @property
    def lag_p90(self) -> float:
        lags = percentiles(self.lags)
        return lags.p90 if lags else 0.0

    @property
    def is_bottleneck(self) -> bool:
        return self.cpu_share > _MAX_CPU or self.lag_p90 > _MAX_LAG_SECONDS


@dataclass
class LevelResult:
    """One server's runs at one level of load."""

    level: float
    runs: list[list[RequestRecord]] = field(default_factory=list)
    overhead: ClientOverhead = field(default_factory=ClientOverhead)
    passed: bool | None = None
    """Whether the trial passed, in a search for goodput."""

    @property
    def label(self) -> str:
        return f"{self.level:.0f}" if self.level >= 100 else f"{self.level:.3g}"

    def summary(self, slo: LatencySlo) -> BenchSummary:
        return summarize([record for run in self.runs for record in run], slo, sum(map(wall_time, self.runs)))


@dataclass
class TargetResult:
    """One server's results at all levels of load."""

    server: BenchTarget
    points: dict[float, LevelResult] = field(default_factory=dict)
    search: GoodputSearch | None = None
    misses_alone: bool = False
    """Whether the search ended because too many requests miss the SLOs even on an idle server."""

    def summaries(self, slo: LatencySlo) -> list[tuple[LevelResult, BenchSummary]]:
        """From the lightest load to the heaviest."""
        return [(point, point.summary(slo)) for _, point in sorted(self.points.items())]

    def records(self) -> list[RequestRecord]:
        return [record for point in self.points.values() for run in point.runs for record in run]

    @property
    def label(self) -> str:
        return printable(f"{self.server.name} ({self.server.model[-_MAX_NAME_CHARACTERS:]})")
