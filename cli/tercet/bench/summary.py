"""Records in, figures out. Times are in seconds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tercet.bench.request import Record


@dataclass(frozen=True)
class Slo:
    ttft: float
    tpot: float

    def met_by(self, record: Record) -> bool:
        return record.ok and (record.ttft or 0) <= self.ttft and (record.tpot or 0) <= self.tpot


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Summary:
    """Latencies and tokens are those of the requests that succeeded. The others still took up `seconds`."""

    requests: int
    failed: int
    unfinished: int
    """Still running when the run was stopped. They are not among `requests`."""
    short: int
    """Answers that ended before the tokens that were asked for."""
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
    ttft: Spread | None
    tpot: Spread | None
    gap: Spread | None
    """Between chunks with text, over all requests."""
    latency: Spread | None
    within_slo: float | None
    """The share of `requests` that succeeded within both SLOs."""


def spread(values: Iterable[float | None]) -> Spread | None:
    known = np.fromiter((value for value in values if value is not None), float)
    if not known.size:
        return None
    return Spread(float(known.mean()), *map(float, np.percentile(known, (50, 90, 99, 100))))


def wall_time(records: Sequence[Record]) -> float:
    """From the first arrival to the last end."""
    ends = [record.ended for record in records if record.ended is not None]
    return max(ends) - min(record.arrival for record in records) if ends else 0.0


def summarize(records: Sequence[Record], slo: Slo | None = None, seconds: float | None = None) -> Summary:
    """To pool several runs, pass all their records, and the sum of their wall times as `seconds`."""
    ended = [record for record in records if record.ended is not None]
    good = [record for record in ended if record.ok]
    seconds = wall_time(records) if seconds is None else seconds
    output_tokens = sum(record.output_tokens for record in good)
    tpot = spread(record.tpot or None for record in good)  # An answer that came in one piece has none.
    return Summary(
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
        ttft=spread(record.ttft for record in good),
        tpot=tpot,
        gap=spread(after - before for record in good for before, after in pairwise(record.chunks)),
        latency=spread(record.ended - record.arrival for record in good if record.ended is not None),
        within_slo=sum(map(slo.met_by, ended)) / len(ended) if slo and ended else None,
    )
