"""The gateway's series that change with every token, kept as plain numbers.

prometheus_client takes a lock for each change. These need none: only the event loop writes, and scrapes read.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tercet_core.runtime.metrics.registry import TOKEN_BUCKETS

_KINDS = ("prompt", "cached", "transferred", "output")
_BOUNDS = tuple(map(float, TOKEN_BUCKETS))
_BOUND_LABELS = (*map(floatToGoString, _BOUNDS), "+Inf")


@dataclass(slots=True)
class TokenCounts:
    """One model's token counts, and its histogram of the gaps between tokens."""

    prompt: int = 0
    cached: int = 0
    transferred: int = 0
    output: int = 0
    first: int = 0
    """The output tokens that began a sequence."""
    gap_seconds: float = 0.0
    gaps: list[int] = field(default_factory=lambda: [0] * len(_BOUND_LABELS))

    def add_first(self, tokens: int) -> None:
        self.output += tokens
        self.first += min(tokens, 1)

    def add_next(self, tokens: int, gap_seconds: float) -> None:
        self.output += tokens
        self.gap_seconds += gap_seconds
        self.gaps[bisect_left(_BOUNDS, gap_seconds)] += 1


class TokenCollector(Collector):
    """The collector that exports each model's `TokenCounts`."""

    def __init__(self) -> None:
        self.interactive: dict[str, TokenCounts] = {}
        self.flex: dict[str, TokenCounts] = {}

    def collect(self) -> Iterator[Metric]:
        text = "Time between one arrival of an interactive sequence's tokens and the next."
        gaps = HistogramMetricFamily("tercet_gateway_token_gap_seconds", text, labels=["model"])
        text = "`prompt` and `output` tokens, and the prompt tokens whose KV was `cached` or `transferred`."
        totals = CounterMetricFamily("tercet_gateway_tokens", text, labels=["model", "kind"])
        for model, counts in self.interactive.copy().items():
            buckets = list(zip(_BOUND_LABELS, accumulate(counts.gaps), strict=True))
            gaps.add_metric([model], buckets, counts.gap_seconds)
            flex = self.flex.get(model) or TokenCounts()
            for kind in _KINDS:
                totals.add_metric([model, kind], getattr(counts, kind) + getattr(flex, kind))
        yield from (gaps, totals)

    describe = collect
