"""PodDisruptionBudgets that pace a node drain, and never stop it for good.

One pod of a role may be evicted at a time, even its only one, and a pod that is not ready always may. The
next eviction waits for the replacement. If that does not come, the budget gives way.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from tercet_core.resources.pool import InferencePool
from tercet_operator.kube import names
from tercet_operator.render.objects import Object, child, condition_of

KIND = "PodDisruptionBudget"
STALL_TIMEOUT = timedelta(minutes=15)
"""Time enough for a new node to join and a large model to load."""


def budget(pool: InferencePool, role: names.Role) -> Object:
    spec = {
        "selector": {"matchLabels": names.selector(pool.metadata.name, role)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return child(pool, role, "policy/v1", KIND, spec=spec)


def relax_budgets(
    objects: Iterable[Object], pods: Iterable[Object], deployments: Iterable[Object], now: datetime
) -> list[Object]:
    """The objects, with no limit on evictions for each role that has waited too long for a pod."""
    waits = [(pod, _unready_since(pod)) for pod in pods] + [(it, _refused_since(it)) for it in deployments]
    stalled = {_role(obj) for obj, since in waits if since and now - since > STALL_TIMEOUT}
    return [
        obj | {"spec": obj["spec"] | {"maxUnavailable": "100%"}}
        if obj["kind"] == KIND and _role(obj) in stalled
        else obj
        for obj in objects
    ]


def _role(obj: Object) -> object:
    return obj["metadata"].get("labels", {}).get(names.ROLE_LABEL)


def _unready_since(pod: Object) -> datetime | None:
    """None also for a pod that has ended or is leaving, since nothing waits for it."""
    status = pod.get("status", {})
    ready = condition_of(pod, "Ready")
    gone = status.get("phase") in ("Succeeded", "Failed") or "deletionTimestamp" in pod["metadata"]
    since = ready.get("lastTransitionTime") or pod["metadata"].get("creationTimestamp")
    return None if gone or ready.get("status") == "True" or not since else datetime.fromisoformat(since)


def _refused_since(deployment: Object) -> datetime | None:
    """A replacement that a quota or a policy does not admit leaves no pod to show the wait."""
    failure = condition_of(deployment, "ReplicaFailure")
    since = failure.get("lastTransitionTime")
    return datetime.fromisoformat(since) if since and failure["status"] == "True" else None
