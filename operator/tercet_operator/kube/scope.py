"""Access to the cluster on behalf of one pool."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeClient
from tercet_operator.kube.kinds import POD, Kind, ObjectRef, has_terminated


@dataclass(frozen=True)
class PoolScope:
    """The API client and the informer cache, with lookups for one pool's objects."""

    client: KubeClient
    cache: InformerCache
    ref: ObjectRef
    uid: str
    """Tells the pool from an earlier or later one with the same name."""

    def ref_to(self, kind: Kind, name: str) -> ObjectRef:
        return ObjectRef(kind, self.ref.namespace, name)

    def get(self, kind: Kind, name: str) -> CachedObject | None:
        return self.cache.get(self.ref_to(kind, name))

    def all(self, *kinds: Kind) -> list[CachedObject]:
        """The cached objects that have the pool's label, whoever owns them."""
        return self.cache.of_pool(self.ref, *kinds)

    def owns(self, obj: CachedObject) -> bool:
        return obj.controller.get("uid") == self.uid

    def child(self, kind: Kind, workload: str) -> CachedObject | None:
        """A workload's object of that kind, if the pool owns it."""
        found = self.get(kind, names.child_name(self.ref.name, workload))
        return found if found and self.owns(found) else None

    def running_pods(self, *workloads: str) -> list[CachedObject]:
        """The pods of these workloads' Deployments that may still be running."""
        deployments = {names.child_name(self.ref.name, workload) for workload in workloads}
        return [pod for pod in self.all(POD) if pod.deployment_name in deployments and _may_be_running(pod)]


def _may_be_running(pod: CachedObject) -> bool:
    """A pod's `deletionTimestamp` is the end of its grace period. On a lost node, it stays long after."""
    deadline = pod.metadata.get("deletionTimestamp")
    overdue = deadline and datetime.fromisoformat(deadline) < datetime.now(UTC)
    return not has_terminated(pod.body) and not overdue
