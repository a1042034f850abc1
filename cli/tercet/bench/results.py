"""The results so far. They are consistent at every moment, so a stopped run can be reported."""

from dataclasses import dataclass, field

from tercet.bench.client import BenchTarget
from tercet.bench.goodput import GoodputSearch
from tercet.bench.request import RequestRecord
from tercet.bench.summary import BenchSummary, percentiles, summarize, wall_time
from tercet.common.slo import LatencySlo
from tercet_core.runtime.logs import printable

_MAX_CPU = 0.7
_MAX_LAG_SECONDS = 0.01
_MAX_NAME_CHARACTERS = 80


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


def level_text(level: float) -> str:
    return f"{level:.0f}" if level >= 100 else f"{level:.3g}"
