"""Renders PodDisruptionBudgets that pace a node drain but never block it for good.

One pod of a workload may be evicted at a time, even its only one, and a pod that is not ready always may. The
next eviction waits for the replacement. If that is not ready within `STALL_TIMEOUT`, the limit is lifted.

That suits replicas of several pods too. Evicting one pod makes its peers unready, so they may follow it.
The pods of other replicas wait until the whole replica is ready again.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from tercet_operator.kube import names
from tercet_operator.kube.kinds import STATEFUL_SET, Object, condition_of, has_terminated
from tercet_operator.render.workloads import Workload, owned_object

KIND = "PodDisruptionBudget"
STALL_TIMEOUT = timedelta(minutes=15)
"""Time enough for a new node to join and a large model to load."""


def budget(workload: Workload) -> Object:
    spec = {
        "selector": {"matchLabels": names.selector(workload.pool.metadata.name, workload.name)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return owned_object(workload.pool, workload.name, "policy/v1", KIND, spec=spec)


def for_replicas(obj: Object, pods: int) -> Object:
    """A budget as the number of a group's `pods` that must stay.

    For `maxUnavailable`, Kubernetes counts by the pods' owners. It allows no eviction at all while a lost
    node keeps a pod of a deleted StatefulSet.
    """
    spec = dict(obj["spec"])
    limited = spec.pop("maxUnavailable") == 1
    return obj | {"spec": spec | {"minAvailable": max(pods - 1, 0) if limited else 0}}


def relax_budgets(
    objects: Iterable[Object], pods: Iterable[Object], owners: Iterable[Object], now: datetime
) -> list[Object]:
    """The objects, with no limit on evictions for each workload that has waited too long for a pod."""
    waits = [(pod, _unready_since(pod)) for pod in pods] + [(it, _refused_since(it)) for it in owners]
    stalled = {names.workload_of(obj) for obj, since in waits if since and now - since > STALL_TIMEOUT}
    return [
        obj | {"spec": obj["spec"] | {"maxUnavailable": "100%"}}
        if obj["kind"] == KIND and names.workload_of(obj) in stalled
        else obj
        for obj in objects
    ]


def _unready_since(pod: Object) -> datetime | None:
    """None also for a pod that has ended or is leaving, since nothing waits for it."""
    ready = condition_of(pod, "Ready")
    gone = has_terminated(pod) or "deletionTimestamp" in pod["metadata"]
    since = ready.get("lastTransitionTime") or pod["metadata"].get("creationTimestamp")
    return None if gone or ready.get("status") == "True" or not since else datetime.fromisoformat(since)


def _refused_since(owner: Object) -> datetime | None:
    """A replacement that a quota or a policy does not admit leaves no pod to show the wait."""
    if owner.get("kind") == STATEFUL_SET.name:
        created, has_pods = (
            owner["metadata"].get("creationTimestamp"),
            owner.get("status", {}).get("replicas"),
        )
        return datetime.fromisoformat(created) if created and not has_pods else None
    failure = condition_of(owner, "ReplicaFailure")
    since = failure.get("lastTransitionTime")
    return datetime.fromisoformat(since) if since and failure["status"] == "True" else None
