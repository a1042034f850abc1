"""A worker's metrics for which models' weights are in memory, and for switching between models."""

from typing import Literal

from tercet_core.runtime.metrics.registry import LabelledMetrics

Fault = Literal["damaged", "disk"]


class WeightMetrics:
    """The series of a worker's weight memory."""

    def __init__(self, define: LabelledMetrics) -> None:
        size = define.gauge(
            "tercet_weights_bytes",
            "Bytes of weights that are `resident`, and their `limit`: `weightMemory`, or else all of them.",
            "state",
        )
        self.resident_bytes, self.limit_bytes = size("resident"), size("limit")
        self.resident = define.gauge(
            "tercet_weights_resident", "1 if the model's weights are in memory, 0 if on disk.", "model"
        )
        self.loads = define.counter(
            "tercet_weights_loads", "Loads of the model's weights into memory after start-up.", "model"
        )
        self.load_seconds = define.histogram(
            "tercet_weights_load_seconds", "Time to load one model's weights into memory."
        )
        self.wait_seconds = define.histogram(
            "tercet_weights_wait_seconds", "Time that a model with requests waited for its weights."
        )
        self.faults = define.counters(
            "tercet_weights_faults",
            "Packed files that were `damaged` and packed again, or that could not be written to `disk`.",
            "cause",
            Fault,
        )
