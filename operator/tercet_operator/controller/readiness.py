"""Computes the `Ready` condition of a pool whose objects have been applied."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from tercet_core.engines.group import worker_groups
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.models import ModelResolution
from tercet_operator.controller.rollout import min_replicas
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import ENDPOINT_SLICE, POD
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.workloads import Accelerators, workload_accelerators
from tercet_operator.status.diagnosis import current_template, diagnose, refusal
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts, compute_ready, is_ready


@dataclass(frozen=True)
class AppliedPool:
    """The state of a pool after a reconcile has applied its objects."""

    pool: InferencePool
    """With the transports and models that its status is about to record."""
    auth: DesiredAuth
    deployments: Mapping[str, CachedObject]
    resolution: ModelResolution
    missing: ReadyCondition | None
    """A Secret, ConfigMap or claim that new pods need and cannot use."""
    changing_transport: bool


class ReadinessChecker:
    """Gathers what `compute_ready` needs from the cache, and delays a pool's change to ready."""

    def __init__(self, scope: PoolScope, gateways: GatewayMonitor, min_ready_seconds: float) -> None:
        self._scope = scope
        self._gateways = gateways
        self._min_ready_seconds = min_ready_seconds
        self._ready_since: dict[int, float] = {}

    def compute(self, applied: AppliedPool, accelerators: Accelerators, *, was_ready: bool) -> ReadyCondition:
        """Checks the pods first, then the API keys, the transport and the gateways' connections."""
        pool, auth = applied.pool, applied.auth
        counts = replica_counts(applied.deployments)
        ready = applied.resolution.waiting or compute_ready(
            counts,
            self._with_endpoints(),
            before=pool.status if was_ready else None,
            scale_to_zero=[it.name for it in worker_groups(pool.spec) if min_replicas(pool, it.name) == 0],
            cause=applied.missing or self._pod_fault(applied, accelerators),
        )
        if ready.ready and auth.keys and not auth.keys.digests:
            ready = ReadyCondition(Reason.NO_API_KEYS, f"the Secret {auth.secret} holds no valid key")
        elif ready.ready and applied.changing_transport:
            ready = ReadyCondition(Reason.ROLLING_OUT, "changing how the pods connect to each other")
        ready = self._gateways.check_connections(ready, counts, was_ready=was_ready)
        if not ready.ready:
            self.reset()
        return ready

    def seconds_to_wait(self, generation: int) -> float:
        """How much longer this generation must look ready before the status says so.

        Nothing reports when nodes have routes to new pods, or when gateways have read new settings.
        """
        now = time.monotonic()
        self._ready_since = {generation: self._ready_since.get(generation, now)}
        return self._ready_since[generation] + self._min_ready_seconds - now

    def reset(self) -> None:
        self._ready_since.clear()

    def _pod_fault(self, applied: AppliedPool, accelerators: Accelerators) -> ReadyCondition | None:
        classes = workload_accelerators(applied.pool, accelerators)
        was_ready = is_ready(applied.pool.status, applied.pool.metadata.generation or 0)
        for name, deployment in applied.deployments.items():
            if ReplicaCounts.of(deployment.body).stale and not was_ready:
                continue  # The last edit may be about to replace the faulty pods.
            pods = [pod.body for pod in self._scope.all(POD) if names.workload_of(pod.body) == name]
            template = current_template(deployment.body)
            if fault := refusal(name, deployment.body) or diagnose(name, pods, classes.get(name), template):
                return fault
        return None

    def _with_endpoints(self) -> set[str]:
        """The workloads whose Service lists a ready pod."""
        return {
            names.workload_of(it.body)
            for it in self._scope.all(ENDPOINT_SLICE)
            if any(endpoint.get("conditions", {}).get("ready") for endpoint in it.body.get("endpoints") or [])
        }


def replica_counts(deployments: Mapping[str, CachedObject]) -> dict[str, ReplicaCounts]:
    return {name: ReplicaCounts.of(deployment.body) for name, deployment in deployments.items()}
