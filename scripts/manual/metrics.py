"""Each role's metrics, from the definitions that the roles use."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry

from manual.markdown import code, table
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.runtime.metrics.tools import ToolMetrics
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_operator.metrics import OperatorMetrics, PoolGauges


def tables() -> dict[str, str]:
    worker, tools = WorkerMetrics("decode"), ToolMetrics()
    gateway = GatewayMetrics()
    gateway.declare("model")
    worker.model("model")
    tools.server("server")
    registries = {
        "gateway metrics": gateway.registry,
        "worker metrics": worker.registry,
        "tool metrics": tools.registry,
        "operator metrics": OperatorMetrics().registry,
    }
    return {name: table(("Name", "Type", "Labels", "Meaning"), _rows(it)) for name, it in registries.items()}


def _rows(registry: CollectorRegistry) -> Iterator[list[str]]:
    definitions = registry._names_to_collectors | {gauge._name: gauge for gauge in PoolGauges.gauges()}
    for family in registry.collect():
        if not family.name.startswith("process_"):
            names = (name for sample in family.samples for name in sample.labels if name != "le")
            # A metric without series shows its labels only in its definition.
            labels = getattr(definitions[family.name], "_labelnames", None) or dict.fromkeys(names)
            name = family.name + ("_total" if family.type == "counter" else "")
            yield [code(name), family.type, ", ".join(map(code, labels)), family.documentation]
