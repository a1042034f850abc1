"""Applies and deletes the objects that a pool owns, and writes nothing when they already match.

The API server adds defaults and normalises values, so a live object cannot be compared with a rendered one.
Instead each apply is remembered with its result, and is repeated once either side has changed.
"""

from collections.abc import Collection, Iterable
from http import HTTPStatus

from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, digest
from tercet_operator.kube.client import FIELD_MANAGER, KubeApiError
from tercet_operator.kube.kinds import CLAIM_TEMPLATE, DEPLOYMENT, POD, RENDERED, SERVICE, Object, ObjectRef
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.device_claims import earlier_templates_to_keep


class NameConflictError(Exception):
    """An object that the pool does not own has the name that one of its objects needs."""


class MissingApiError(Exception):
    """The cluster does not serve the kind of one of the pool's objects."""


class OwnedObjects:
    """The objects that one pool owns, and a record of what was last applied to each."""

    def __init__(self, scope: PoolScope) -> None:
        self.scope = scope
        self._client = scope.client
        self._applied: dict[ObjectRef, tuple[str, str]] = {}

    async def apply(self, desired: Object, *, initial_replicas: int | None = None) -> CachedObject:
        """Returns the object in a state no older than the operator's last change to it.

        `initial_replicas` is the size of a new Deployment whose count then belongs to the autoscaler.
        """
        ref, desired_digest = ObjectRef.of(desired), digest(desired)
        cached = self.scope.cache.get(ref)
        if cached and self._applied.get(ref) == (desired_digest, cached.fingerprint):
            return cached
        initial = desired
        if initial_replicas is not None:
            initial = desired | {"spec": desired["spec"] | {"replicas": initial_replicas}}
        probably_new = cached is None and ref not in self._applied
        if probably_new and (created := await self._apply_new(initial)):
            current = CachedObject.of(created)
        elif live := await self._client.get(ref):
            current = CachedObject.of(live)
            if not self.scope.owns(current):
                await self._check_adoptable(current)
            if self._applied.get(ref) == (desired_digest, current.fingerprint):
                return current
            current = CachedObject.of(await self._client.apply(await self._as_update(desired, live)))
        else:
            current = CachedObject.of(await self._client.apply(initial))
        self._applied[ref] = (desired_digest, current.fingerprint)
        return current

    async def prune(self, keep: Collection[ObjectRef]) -> None:
        earlier = earlier_templates_to_keep(self.scope.all(CLAIM_TEMPLATE), self.scope.all(POD), keep)
        for obj in self.scope.all(*RENDERED):
            if obj.ref not in keep and obj.ref not in earlier:
                await self.delete(obj)

    async def delete(self, obj: CachedObject) -> None:
        if self.scope.owns(obj) and not obj.is_deleting:
            await self._client.delete(obj.ref, obj.uid)
            self._applied.pop(obj.ref, None)

    async def refresh_mounts(self, pods: Iterable[CachedObject], annotation: str, version: str) -> None:
        """Annotates the pods, so that the kubelet updates their mounts now and not in a minute or two."""
        for pod in pods:
            if pod.metadata.get("annotations", {}).get(annotation) != version:
                await self._client.merge(pod.ref, {"metadata": {"annotations": {annotation: version}}})

    async def _apply_new(self, obj: Object) -> Object | None:
        try:
            return await self._client.apply_new(obj)
        except KubeApiError as error:
            if error.code == HTTPStatus.NOT_FOUND and (since := ObjectRef.of(obj).kind.served_since):
                raise MissingApiError(
                    f"{names.workload_of(obj)} needs a {obj['kind']}, but the cluster does not serve "
                    f"{obj['apiVersion']}, which came with Kubernetes {since}"
                ) from None
            raise

    async def _check_adoptable(self, obj: CachedObject) -> None:
        """Only an orphan is adopted: `kubectl delete --cascade=orphan` leaves all our labels and no owner."""
        ours = names.labels(self.scope.ref.name, names.workload_of(obj.body))
        if obj.metadata.get("ownerReferences") or not ours.items() <= obj.metadata.get("labels", {}).items():
            raise NameConflictError(f"{obj.ref} exists and is not this pool's; remove it or rename the pool")
        # The cache may not show yet that this pool is being deleted. Adopting would then delete the orphan.
        pool = (await self._client.get(self.scope.ref) or {}).get("metadata", {})
        if pool.get("uid") != self.scope.uid or "deletionTimestamp" in pool:
            raise KubeApiError(HTTPStatus.CONFLICT, f"{self.scope.ref} is being deleted")

    async def _as_update(self, desired: Object, live: Object) -> Object:
        update = desired | {"metadata": desired["metadata"] | {"uid": live["metadata"]["uid"]}}
        ref = ObjectRef.of(desired)
        if ref.kind == DEPLOYMENT and "replicas" not in desired["spec"] and _manages_replicas(live):
            # Dropping the field would reset it to 1, so it is applied until another manager scales.
            update["spec"] = desired["spec"] | {"replicas": live["spec"]["replicas"]}
            update["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"]
        if ref.kind == SERVICE and _renumbered(*(it["spec"].get("ports", []) for it in (desired, live))):
            # Apply matches ports by number, so it would add ours beside the edited one, under the same name.
            await self._client.merge(ref, {"spec": {"ports": desired["spec"]["ports"]}})
        return update


def _manages_replicas(deployment: Object) -> bool:
    return any(
        entry["manager"] == FIELD_MANAGER and "f:replicas" in entry["fieldsV1"].get("f:spec", {})
        for entry in deployment["metadata"].get("managedFields", [])
    )


def _renumbered(desired: list[Object], live: list[Object]) -> bool:
    numbers = {port["name"]: port["port"] for port in desired}
    return any(port["port"] != numbers.get(port.get("name"), port["port"]) for port in live)
