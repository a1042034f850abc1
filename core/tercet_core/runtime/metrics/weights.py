"""A worker's metrics for which models' weights are in memory, and for switching between models."""

from typing import Literal, get_args

from prometheus_client import Counter, Gauge

from tercet_core.runtime.metrics.registry import MetricsRegistry

Fault = Literal["damaged", "disk"]


class WeightMetrics:
    """The series of a worker's weight memory."""

    def __init__(self, registry: MetricsRegistry, role: str) -> None:
        self._role = role
        size = registry.gauge(
            "tercet_weights_bytes",
            "Bytes of weights that are `resident`, and their `limit`: `weightMemory`, or else all of them.",
            "role",
            "state",
        )
        self.resident_bytes, self.limit_bytes = size.labels(role, "resident"), size.labels(role, "limit")
        self._resident = registry.gauge(
            "tercet_weights_resident",
            "1 if the model's weights are in memory, 0 if on disk.",
            "role",
            "model",
        )
        self._loads = registry.counter(
            "tercet_weights_loads",
            "Loads of the model's weights into memory after start-up.",
            "role",
            "model",
        )
        self.load_seconds = registry.histogram(
            "tercet_weights_load_seconds", "Time to load one model's weights into memory.", "role"
        ).labels(role)
        self.wait_seconds = registry.histogram(
            "tercet_weights_wait_seconds", "Time that a model with requests waited for its weights.", "role"
        ).labels(role)
        faults = registry.counter(
            "tercet_weights_faults",
            "Packed files that were `damaged` and packed again, or that could not be written to `disk`.",
            "role",
            "cause",
        )
        self.faults = {cause: faults.labels(role, cause) for cause in get_args(Fault)}

    def resident(self, model: str) -> Gauge:
        return self._resident.labels(self._role, model)

    def loads(self, model: str) -> Counter:
        return self._loads.labels(self._role, model)
