"""What a worker measures of which models' weights are in memory, and of switching between them."""

from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tercet_core.runtime.metrics import WAIT_BUCKETS

Fault = Literal["damaged", "disk"]


class WeightMetrics:
    def __init__(self, registry: CollectorRegistry, role: str) -> None:
        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["role"], buckets=WAIT_BUCKETS, registry=registry).labels(role)

        self._role = role
        size = Gauge(
            "tercet_weights_bytes",
            "Bytes of weights that are `resident`, and their `limit`: `weightMemory`, or else all of them.",
            ("role", "state"),
            registry=registry,
        )
        self.resident_bytes, self.limit_bytes = size.labels(role, "resident"), size.labels(role, "limit")
        self._resident = Gauge(
            "tercet_weights_resident",
            "1 if the model's weights are in memory, and 0 if they wait on disk.",
            ("role", "model"),
            registry=registry,
        )
        self._loads = Counter(
            "tercet_weights_loads",
            "Times that the model's weights were brought into memory after start-up.",
            ("role", "model"),
            registry=registry,
        )
        self.load_seconds = histogram(
            "tercet_weights_load_seconds", "Time to bring one model's weights into memory."
        )
        self.wait_seconds = histogram(
            "tercet_weights_wait_seconds", "Time that a model with work waited for room and for its weights."
        )
        faults = Counter(
            "tercet_weights_faults",
            "Packed files that were `damaged` and packed again, or that a failing `disk` did not take.",
            ("role", "cause"),
            registry=registry,
        )
        self.faults = {cause: faults.labels(role, cause) for cause in get_args(Fault)}

    def resident(self, model: str) -> Gauge:
        return self._resident.labels(self._role, model)

    def loads(self, model: str) -> Counter:
        return self._loads.labels(self._role, model)
