"""The operator's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import Gauge, Metric
from prometheus_client.registry import Collector

from tercet_core.resources.status import PoolStatus, RoleStatus
from tercet_core.runtime.metrics.registry import MetricsRegistry

_GAUGES = (
    (
        "tercet_operator_pool_ready",
        "1 if the pool's Ready condition is true for its current spec, or else 0.",
    ),
    ("tercet_operator_pool_reason", "1, with the reason of the pool's Ready condition.", "reason"),
    ("tercet_operator_replicas", "A role's replicas that are `ready` or `wanted`.", "role", "state"),
)


@dataclass(frozen=True)
class PoolState:
    """What the metrics show of one pool."""

    namespace: str
    name: str
    ready: bool
    status: PoolStatus


class PoolGauges(Collector):
    """The collector of per-pool gauges. It reads `source` at each scrape, so a deleted pool's series go."""

    def __init__(self) -> None:
        self.source: Callable[[], Iterable[PoolState]] = tuple
        self.is_current: Callable[[], bool] = lambda: True
        """An operator that is cut off shows no pools, or its old view would hide what the new leader sees."""

    def collect(self) -> Iterator[Metric]:
        ready, reason, replicas = self.gauges()
        for pool in self.source() if self.is_current() else ():
            ready.labels(pool.namespace, pool.name).set(pool.ready)
            for condition in pool.status.conditions:
                if condition.type == "Ready":
                    reason.labels(pool.namespace, pool.name, condition.reason).set(1)
            for role, pods in pool.status:
                if isinstance(pods, RoleStatus):
                    replicas.labels(pool.namespace, pool.name, role, "ready").set(pods.ready)
                    replicas.labels(pool.namespace, pool.name, role, "wanted").set(pods.wanted)
        for gauge in (ready, reason, replicas):
            yield from gauge.collect()

    @staticmethod
    def gauges() -> list[Gauge]:
        return [
            Gauge(name, text, ("namespace", "pool", *labels), registry=None)
            for name, text, *labels in _GAUGES
        ]


class OperatorMetrics:
    """All the metrics of the operator."""

    def __init__(self) -> None:
        self.registry = registry = MetricsRegistry()
        self.leader = registry.gauge(
            "tercet_operator_leader", "1 for the operator that may write, and 0 for a standby."
        )
        self.pools = registry.gauge("tercet_operator_pools", "Pools, by their Ready condition.", "ready")
        self.each_pool = PoolGauges()
        registry.register(self.each_pool)
        self.reconciles = registry.counter(
            "tercet_operator_reconciles",
            "Reconciles, by result: ok, error, or outdated if an object changed meanwhile.",
            result=("ok", "error", "outdated"),
        )
        self.reconcile_duration = registry.histogram(
            "tercet_operator_reconcile_duration_seconds", "Time taken by one reconcile of one pool."
        )
        self.queued_pools = registry.gauge("tercet_operator_queued_pools", "Pools that await a reconcile.")
        self.api_requests = registry.counter(
            "tercet_operator_api_requests",
            "Requests to the API server, by method and status code (0: no answer). "
            "Watches and the Lease are left out.",
            "method",
            "code",
        )
