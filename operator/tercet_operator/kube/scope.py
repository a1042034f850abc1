"""Access to the cluster on behalf of one pool."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeClient
from tercet_operator.kube.kinds import DEPLOYMENT, POD, SERVICE, STATEFUL_SET, Kind, ObjectRef, has_terminated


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

    def peers(self, group: str) -> CachedObject | None:
        """The Service that a worker group has for as long as it has replicas of several pods."""
        found = self.get(SERVICE, names.peers_name(self.ref.name, group))
        return found if found and self.owns(found) else None

    def scale_target(self, workload: str) -> CachedObject | None:
        """The object that has the workload's size, once one has."""
        found = self.peers(workload) or self.child(DEPLOYMENT, workload)
        return found if found and found.replicas is not None else None

    async def scale(self, target: CachedObject, replicas: int, manager: str) -> None:
        """Fails with a conflict if the object has changed since it was read."""
        metadata = {"resourceVersion": target.metadata["resourceVersion"]}
        if target.ref.kind == DEPLOYMENT:
            patch = {"metadata": metadata, "spec": {"replicas": replicas}}
            await self.client.merge_as(manager, target.ref, "scale", patch)
        else:
            metadata["annotations"] = {names.REPLICAS_ANNOTATION: str(replicas)}
            await self.client.merge_as(manager, target.ref, "", {"metadata": metadata})

    def running_pods(self, *workloads: str) -> list[CachedObject]:
        """The pods of these workloads' Deployments and StatefulSets that may still be running."""
        deployments = {names.child_name(self.ref.name, workload) for workload in workloads}
        return [
            pod
            for pod in filter(_may_be_running, self.all(POD))
            if pod.deployment_name in deployments
            or (pod.controller.get("kind") == STATEFUL_SET.name and names.workload_of(pod.body) in workloads)
        ]


def _may_be_running(pod: CachedObject) -> bool:
    """A pod's `deletionTimestamp` is the end of its grace period. On a lost node, it stays long after."""
    deadline = pod.metadata.get("deletionTimestamp")
    overdue = deadline and datetime.fromisoformat(deadline) < datetime.now(UTC)
    return not has_terminated(pod.body) and not overdue
