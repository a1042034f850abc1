"""The registry in which a process defines its metrics, and the histogram buckets that roles share."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics import MetricWrapperBase, disable_created_metrics

TOKEN_BUCKETS = (
    *(0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075),
    *(0.01, 0.015, 0.02, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
"""OpenTelemetry's bounds for time per token, with more below 25 ms for fast decoders."""

WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60)
"""OpenTelemetry's bounds for time to first token, and two more for long prompts."""

_Metric = TypeVar("_Metric", bound=MetricWrapperBase)


class MetricsRegistry(CollectorRegistry):
    """One process's metrics, with the standard `process_*` series. Defining a metric again returns it."""

    def __init__(self) -> None:
        super().__init__()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=self)
        self._defined: dict[str, Any] = {}

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return self._define(Counter, name, text, labels)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return self._define(Gauge, name, text, labels)

    def histogram(
        self, name: str, text: str, *labels: str, buckets: Sequence[float] = WAIT_BUCKETS
    ) -> Histogram:
        return self._define(Histogram, name, text, labels, buckets=buckets)

    def _define(self, kind: Callable[..., _Metric], name: str, *args: Any, **options: Any) -> _Metric:
        if name not in self._defined:
            self._defined[name] = kind(name, *args, registry=self, **options)
        return cast(_Metric, self._defined[name])

    def task_gauge(self) -> Gauge:
        return self.gauge("tercet_tasks", "Tasks on the event loop. Growth with no requests shows a leak.")


def count_tasks(gauge: Gauge) -> None:
    """Makes the gauge report the number of tasks on the running event loop."""
    loop = asyncio.get_running_loop()
    gauge.set_function(lambda: len(asyncio.all_tasks(loop)))
