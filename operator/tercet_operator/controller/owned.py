"""Make one pool's children match what was rendered, and write nothing when they do.

The API server adds defaults and respells values, so a live object cannot be compared with a rendered one.
Instead each apply is remembered with its result, and is repeated once either side has changed.
"""

from collections.abc import Collection, Iterable
from http import HTTPStatus

from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache, digest
from tercet_operator.kube.client import FIELD_MANAGER, KubeApiError, KubeClient
from tercet_operator.kube.kinds import DEPLOYMENT, RENDERED, SERVICE, ObjectRef
from tercet_operator.render import Object


class NameConflictError(Exception):
    """An object has the name that a child needs."""


class OwnedObjects:
    def __init__(self, api: KubeClient, cache: InformerCache, pool: ObjectRef, uid: str) -> None:
        self._api = api
        self._cache = cache
        self._pool = pool
        self._uid = uid
        self._applied: dict[ObjectRef, tuple[str, str]] = {}

    async def apply(self, wanted: Object, *, first_replicas: int | None = None) -> CachedObject:
        """Returns the child in a state no older than its last change by the operator.

        `first_replicas` is the size of a new Deployment whose count then belongs to someone else.
        """
        ref, wanted_digest = ObjectRef.of(wanted), digest(wanted)
        cached = self._cache.get(ref)
        if cached and self._applied.get(ref) == (wanted_digest, cached.fingerprint):
            return cached
        first = wanted
        if first_replicas is not None:
            first = wanted | {"spec": wanted["spec"] | {"replicas": first_replicas}}
        probably_new = cached is None and ref not in self._applied
        if probably_new and (created := await self._api.apply_new(first)):
            seen = CachedObject.of(created)
        elif live := await self._api.get(ref):
            seen = CachedObject.of(live)
            if not self.owns(seen):
                await self._check_adoptable(seen)
            if self._applied.get(ref) == (wanted_digest, seen.fingerprint):
                return seen
            seen = CachedObject.of(await self._api.apply(await self._as_update(wanted, live)))
        else:
            seen = CachedObject.of(await self._api.apply(first))
        self._applied[ref] = (wanted_digest, seen.fingerprint)
        return seen

    async def prune(self, keep: Collection[ObjectRef]) -> None:
        for seen in self._cache.of_pool(self._pool, *RENDERED):
            if seen.ref not in keep:
                await self.delete(seen)

    async def delete(self, seen: CachedObject) -> None:
        if self.owns(seen) and "deletionTimestamp" not in seen.metadata:
            await self._api.delete(seen.ref, seen.metadata["uid"])
            self._applied.pop(seen.ref, None)

    async def refresh_mounts(self, pods: Iterable[CachedObject], annotation: str, version: str) -> None:
        """A node updates a mounted ConfigMap or Secret in a minute or two, or when the pod is touched."""
        for pod in pods:
            if pod.metadata.get("annotations", {}).get(annotation) != version:
                await self._api.merge(pod.ref, {"metadata": {"annotations": {annotation: version}}})

    def owns(self, seen: CachedObject) -> bool:
        return seen.controller.get("uid") == self._uid

    async def _check_adoptable(self, seen: CachedObject) -> None:
        """`kubectl delete --cascade=orphan` leaves children with all our labels and no owner."""
        labels = seen.metadata.get("labels", {})
        ours = names.labels(self._pool.name, labels.get(names.ROLE_LABEL))
        if seen.metadata.get("ownerReferences") or not ours.items() <= labels.items():
            raise NameConflictError(f"{seen.ref} exists and is not this pool's; remove it or rename the pool")
        # The cache may not show yet that this very pool is letting go, and adoption would delete the child.
        pool = (await self._api.get(self._pool) or {}).get("metadata", {})
        if pool.get("uid") != self._uid or "deletionTimestamp" in pool:
            raise KubeApiError(HTTPStatus.CONFLICT, f"{self._pool} is being deleted")

    async def _as_update(self, wanted: Object, live: Object) -> Object:
        update = wanted | {"metadata": wanted["metadata"] | {"uid": live["metadata"]["uid"]}}
        ref = ObjectRef.of(wanted)
        if ref.kind == DEPLOYMENT and "replicas" not in wanted["spec"] and _holds_replicas(live):
            # Letting go of the field would reset it to 1. It is held until someone else scales.
            update["spec"] = wanted["spec"] | {"replicas": live["spec"]["replicas"]}
            update["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"]
        if ref.kind == SERVICE and _renumbered(wanted["spec"]["ports"], live["spec"].get("ports", [])):
            # Apply matches ports by number, so it would add ours beside the edited one, under the same name.
            await self._api.merge(ref, {"spec": {"ports": wanted["spec"]["ports"]}})
        return update


def _holds_replicas(deployment: Object) -> bool:
    ours = [
        entry["fieldsV1"].get("f:spec", {})
        for entry in deployment["metadata"].get("managedFields", [])
        if entry["manager"] == FIELD_MANAGER
    ]
    return any("f:replicas" in fields for fields in ours)


def _renumbered(wanted: list[Object], live: list[Object]) -> bool:
    numbers = {port["name"]: port["port"] for port in wanted}
    return any(port["port"] != numbers.get(port.get("name"), port["port"]) for port in live)
