"""The registry in which a process defines its metrics, and the histogram buckets that roles share."""

import asyncio
from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

TOKEN_BUCKETS = (
    *(0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075),
    *(0.01, 0.015, 0.02, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
"""OpenTelemetry's bounds for time per token, with more below 25 ms for fast decoders."""

WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60)
"""OpenTelemetry's bounds for time to first token, and two more for long prompts."""


class MetricsRegistry(CollectorRegistry):
    """One process's metrics. It starts with the standard `process_*` series."""

    def __init__(self) -> None:
        super().__init__()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=self)

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, registry=self)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, registry=self)

    def histogram(
        self, name: str, text: str, *labels: str, buckets: Sequence[float] = WAIT_BUCKETS
    ) -> Histogram:
        return Histogram(name, text, labels, buckets=buckets, registry=self)

    def task_gauge(self) -> Gauge:
        return self.gauge("tercet_tasks", "Tasks on the event loop. Growth with no requests shows a leak.")


def count_tasks(gauge: Gauge) -> None:
    """Makes the gauge report the number of tasks on the running event loop."""
    loop = asyncio.get_running_loop()
    gauge.set_function(lambda: len(asyncio.all_tasks(loop)))
