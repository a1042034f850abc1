"""The metrics reference, from the definitions that the roles use."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry

from tercet_core.metrics.gateway import GatewayMetrics
from tercet_core.metrics.operator import OperatorMetrics, PoolGauges
from tercet_core.metrics.tools import ToolMetrics
from tercet_core.metrics.worker import WorkerMetrics

INTRODUCTION = """<!-- Generated from tercet_core.metrics by `make generate`. Do not edit. -->
# Metrics

Every process serves `/metrics` on a port of its own: 9090 in a pod, and locally the one that `tercet up`
prints. Label values come from the manifest or from fixed sets, so a client cannot create series. Only
`tenant` can come from a header, and past 1,024 tenants it is `(others)`. The
`gen_ai_server_*` names are OpenTelemetry's, with added buckets: those for time per token go down to 0.5 ms.
On Linux, each process also has the usual `process_*` metrics.

Beside the labels below, every series has `role`, and those of a pool's processes have `pool`. Where a table
lists `role`, it is the role that the series is about. [Monitoring](monitoring.md) has scraping,
dashboards and alerts."""
HEADING = "| Name | Type | Labels | Meaning |\n|---|---|---|---|"


def outputs() -> dict[str, str]:
    registries = {
        "Gateway": GatewayMetrics().registry,
        "Prefill and decode workers": WorkerMetrics("decode").registry,
        "Tool workers": ToolMetrics().registry,
        "Operator": OperatorMetrics().registry,
    }
    parts = [INTRODUCTION]
    for title, registry in registries.items():
        parts += [f"## {title}", "\n".join([HEADING, *rows(registry)])]
    return {"docs/metrics.md": "\n\n".join(parts) + "\n"}


def rows(registry: CollectorRegistry) -> Iterator[str]:
    definitions = registry._names_to_collectors | {gauge._name: gauge for gauge in PoolGauges.gauges()}
    for family in registry.collect():
        if not family.name.startswith("process_"):
            # A metric without series shows its labels nowhere else.
            labels = vars(definitions[family.name])["_labelnames"]
            name = family.name + ("_total" if family.type == "counter" else "")
            spelled = ", ".join(f"`{label}`" for label in labels)
            yield f"| `{name}` | {family.type} | {spelled} | {family.documentation} |"
