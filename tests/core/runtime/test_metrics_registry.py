"""Series whose labels are known exist before their first event."""

from typing import Literal

from tercet_core.runtime.metrics.registry import LabelledMetrics, MetricsRegistry


def samples(registry, name):
    (family,) = (it for it in registry.collect() if it.name == name)
    return {tuple(sample.labels.values()): sample.value for sample in family.samples}


def test_each_combination_of_known_label_values_starts_at_zero():
    registry = MetricsRegistry()
    registry.counter("routes", "Routes.", role=("a", "b"), cache=("x", "y"))
    assert samples(registry, "routes") == {("a", "x"): 0, ("a", "y"): 0, ("b", "x"): 0, ("b", "y"): 0}


def test_two_sets_of_fixed_labels_share_one_metric():
    registry = MetricsRegistry()
    for model in ("m", "n"):
        faults = LabelledMetrics(registry, model=model).counters(
            "faults", "Faults.", "cause", Literal["a", "b"]
        )
    faults["b"].inc()
    assert samples(registry, "faults") == {("m", "a"): 0, ("m", "b"): 0, ("n", "a"): 0, ("n", "b"): 1}
