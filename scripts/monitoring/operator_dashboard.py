"""The operator, and all pools as it sees them."""

from monitoring.grafana import Dashboard, Panel, PanelRow
from monitoring.promql import QueryScope

ALL = QueryScope("$__rate_interval")

_WANTED, _READY = (
    ALL.highest("tercet_operator_replicas", f'state="{state}"', by="namespace, pool, role")
    for state in ("wanted", "ready")
)


def _own(series: str) -> str:
    """Other programs export `process_*` too."""
    return f"max({series} and on (namespace, job, instance) tercet_operator_queued_pools)"


POOLS = [
    Panel(
        "Pools",
        "By their Ready condition.",
        "short",
        {"ready: {{ready}}": ALL.highest("tercet_operator_pools", by="ready")},
    ),
    Panel(
        "Each pool's readiness",
        "1 while Ready is true for the current spec.",
        "short",
        {"{{namespace}}/{{pool}}": ALL.highest("tercet_operator_pool_ready", by="namespace, pool")},
    ),
    Panel(
        "Missing replicas",
        "Wanted but not ready.",
        "short",
        {"{{namespace}}/{{pool}}": f"sum by (namespace, pool) (clamp_min({_WANTED} - {_READY}, 0))"},
    ),
]

WORK = [
    Panel(
        "Leader",
        "1 for the operator that reconciles, and 0 for a standby.",
        "short",
        {"{{instance}}": ALL.highest("tercet_operator_leader", by="instance")},
    ),
    Panel(
        "Reconciles",
        "An outdated one met an object that had just changed, and is repeated.",
        "ops",
        {"{{result}}": ALL.rate("tercet_operator_reconciles_total", by="result")},
    ),
    Panel(
        "Reconcile time", "For one pool.", "s", ALL.percentiles("tercet_operator_reconcile_duration_seconds")
    ),
    Panel(
        "Queue",
        "Pools that wait to be reconciled.",
        "short",
        {"pools": ALL.highest("tercet_operator_queued_pools")},
    ),
    Panel(
        "API server requests",
        "Settled pools cause no writes. Code 0 means no answer.",
        "reqps",
        {"{{method}} {{code}}": ALL.rate("tercet_operator_api_requests_total", by="method, code")},
    ),
    Panel(
        "CPU",
        "Cores in use.",
        "short",
        {"operator": _own("rate(process_cpu_seconds_total[$__rate_interval])")},
    ),
    Panel("Memory", "Resident.", "bytes", {"operator": _own("process_resident_memory_bytes")}),
]

DASHBOARD = Dashboard(
    uid="tercet-operator",
    title="Tercet operator",
    variables={},
    rows=[PanelRow("Pools", POOLS), PanelRow("Work", WORK)],
)
