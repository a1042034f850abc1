"""Computes the `Ready` condition of a pool whose objects have been applied."""

from collections.abc import Mapping
from dataclasses import dataclass

from tercet_core.engines.group import worker_groups
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.models import ModelResolution
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import ENDPOINT_SLICE, POD
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.workloads import workload_accelerators
from tercet_operator.status.diagnosis import current_template, diagnose, refusal
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts, compute_ready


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


def check_readiness(
    scope: PoolScope, applied: AppliedPool, accelerators: Accelerators, *, was_ready: bool
) -> ReadyCondition:
    """Checks the pods first, then the API keys and the transport."""
    pool, auth = applied.pool, applied.auth
    autoscaled = (group for group in worker_groups(pool.spec) if group.spec.autoscale)
    ready = applied.resolution.waiting or compute_ready(
        replica_counts(applied.deployments),
        _with_endpoints(scope),
        before=pool.status if was_ready else None,
        scale_to_zero=[group.name for group in autoscaled if group.min_replicas == 0],
        cause=applied.missing or _pod_fault(scope, applied, accelerators, was_ready=was_ready),
    )
    if ready.ready and auth.keys and not auth.keys.digests:
        return ReadyCondition(Reason.NO_API_KEYS, f"the Secret {auth.secret} holds no valid key")
    if ready.ready and applied.changing_transport:
        return ReadyCondition(Reason.ROLLING_OUT, "changing how the pods connect to each other")
    return ready


def _pod_fault(
    scope: PoolScope, applied: AppliedPool, accelerators: Accelerators, *, was_ready: bool
) -> ReadyCondition | None:
    classes = workload_accelerators(applied.pool, accelerators)
    for name, deployment in applied.deployments.items():
        if ReplicaCounts.of(deployment.body).stale and not was_ready:
            continue  # The last edit may be about to replace the faulty pods.
        pods = [pod.body for pod in scope.all(POD) if names.workload_of(pod.body) == name]
        template = current_template(deployment.body)
        if fault := refusal(name, deployment.body) or diagnose(name, pods, classes.get(name), template):
            return fault
    return None


def _with_endpoints(scope: PoolScope) -> set[str]:
    """The workloads whose Service lists a ready pod."""
    return {
        names.workload_of(it.body)
        for it in scope.all(ENDPOINT_SLICE)
        if any(endpoint.get("conditions", {}).get("ready") for endpoint in it.body.get("endpoints") or [])
    }


def replica_counts(deployments: Mapping[str, CachedObject]) -> dict[str, ReplicaCounts]:
    return {name: ReplicaCounts.of(deployment.body) for name, deployment in deployments.items()}
