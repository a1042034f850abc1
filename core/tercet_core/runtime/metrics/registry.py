"""The registry in which a process defines its metrics, and the histogram buckets that roles share."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any, TypeVar, cast, get_args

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

    def counter(self, name: str, text: str, *labels: str, **known: Iterable[str]) -> Counter:
        """`known` maps labels to their values. They start at 0, or `rate` would miss their first event."""
        counter = self._define(Counter, name, text, (*labels, *known))
        for values in product(*known.values()) if known else ():
            counter.labels(*values)
        return counter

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


class LabelledMetrics:
    """Defines metrics with some labels fixed. `counter` and `gauge` return a function of the other labels."""

    def __init__(self, registry: MetricsRegistry, **fixed: str) -> None:
        self._registry = registry
        self._names, self._values = tuple(fixed), tuple(fixed.values())

    def counter(self, name: str, text: str, *labels: str) -> Callable[..., Counter]:
        return partial(self._registry.counter(name, text, *self._names, *labels).labels, *self._values)

    def counters(self, name: str, text: str, label: str, values: object) -> dict[str, Counter]:
        """A series for each of `values`, which is a `Literal` type."""
        series = self.counter(name, text, label)
        return {value: series(value) for value in get_args(values)}

    def gauge(self, name: str, text: str, *labels: str) -> Callable[..., Gauge]:
        return partial(self._registry.gauge(name, text, *self._names, *labels).labels, *self._values)

    def histogram(self, name: str, text: str, buckets: Sequence[float] = WAIT_BUCKETS) -> Histogram:
        return self._registry.histogram(name, text, *self._names, buckets=buckets).labels(*self._values)


def count_tasks(gauge: Gauge) -> None:
    """Makes the gauge report the number of tasks on the running event loop."""
    loop = asyncio.get_running_loop()
    gauge.set_function(lambda: len(asyncio.all_tasks(loop)))
