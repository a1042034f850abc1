"""Computes the `Ready` condition of a pool whose objects have been applied."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tercet_core.engines.group import worker_groups
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.models import ModelResolution
from tercet_operator.controller.replicas import AppliedGroup, cached_state
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import DEPLOYMENT, ENDPOINT_SLICE, POD
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.workloads import workload_accelerators
from tercet_operator.status.diagnosis import current_template, diagnose, most_urgent, refusal
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts, compute_ready


@dataclass(frozen=True)
class AppliedPool:
    """The state of a pool after a reconcile has applied its objects."""

    pool: InferencePool
    """With the transports and models that its status is about to record."""
    auth: DesiredAuth
    workloads: Mapping[str, CachedObject | AppliedGroup]
    """Each one's Deployment, or its replicas of several pods."""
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
        replica_counts(applied.workloads),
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
    causes = []
    for name, workload in applied.workloads.items():
        deployment: CachedObject | AppliedGroup | None = workload
        if isinstance(workload, AppliedGroup):
            causes += [workload.refusal, workload.state.cause(name, classes.get(name))]
            deployment = None if workload.state.revision else workload.state.deployment
        # The last edit may be about to replace the faulty pods.
        if isinstance(deployment, CachedObject) and (
            was_ready or not ReplicaCounts.of(deployment.body).stale
        ):
            pods = [pod.body for pod in scope.all(POD) if pod.deployment_name == deployment.ref.name]
            template = current_template(deployment.body)
            causes += [refusal(name, deployment.body), diagnose(name, pods, classes.get(name), template)]
    return most_urgent(causes)


def _with_endpoints(scope: PoolScope) -> set[str]:
    """The workloads whose Service lists a ready pod. The Service of a replica's peers lists any pod."""
    peers = {names.peers_name(scope.ref.name, name) for name in names.ALL_ROLES}
    return {
        names.workload_of(it.body)
        for it in scope.all(ENDPOINT_SLICE)
        if it.metadata["labels"].get("kubernetes.io/service-name") not in peers
        and any(endpoint.get("conditions", {}).get("ready") for endpoint in it.body.get("endpoints") or [])
    }


def replica_counts(workloads: Mapping[str, CachedObject | AppliedGroup]) -> dict[str, ReplicaCounts]:
    return {
        name: it.state.counts if isinstance(it, AppliedGroup) else ReplicaCounts.of(it.body)
        for name, it in workloads.items()
    }


def cached_counts(scope: PoolScope) -> dict[str, ReplicaCounts]:
    """The counts of a pool whose spec could not be applied."""
    return {
        name: ReplicaCounts.of(target.body)
        if target.ref.kind == DEPLOYMENT
        else replace(cached_state(scope, name), wanted=target.replicas or 0).counts
        for name in names.ALL_ROLES
        if (target := scope.scale_target(name))
    }
