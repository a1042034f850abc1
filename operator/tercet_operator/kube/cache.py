"""The informer cache: the watched objects in memory, so that reconciling an unchanged pool needs no request.

Watches keep it current. They miss what is deleted while they are broken, so a periodic list corrects it. The
cache may lag, so it is used only to decide that a write is not needed.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterable
from dataclasses import dataclass
from typing import Self

from tercet_core.resources.scaling import MAX_REPLICAS
from tercet_operator.kube.kinds import (
    DEPLOYMENT,
    JOB,
    POD,
    POOL,
    SECRET,
    SERVICE,
    STATEFUL_SET,
    Kind,
    Object,
    ObjectRef,
)
from tercet_operator.kube.names import POOL_LABEL, REPLICAS_ANNOTATION

_TEMPLATED = (DEPLOYMENT, STATEFUL_SET)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class CachedObject:
    """One version of a Kubernetes object, trimmed to what the operator reads."""

    ref: ObjectRef
    body: Object
    """Without the bulky parts that nothing reads, and without a Secret's data."""
    fingerprint: str
    """Changes when anything that the operator could have applied does, and not when the status does."""

    @classmethod
    def of(cls, obj: Object) -> Self:
        ref = ObjectRef.of(obj)
        metadata = {field: value for field, value in obj["metadata"].items() if field != "managedFields"}
        content = {field: value for field, value in obj.items() if field not in ("metadata", "status")}
        identity = [metadata.get(field) for field in ("uid", "generation", "labels", "ownerReferences")]
        body = obj | {"metadata": metadata}
        if ref.kind in _TEMPLATED:
            pod = {"volumes": _secret_volumes(obj["spec"].get("template", {}).get("spec", {}))}
            replicas, paused = obj["spec"]["replicas"], obj["spec"].get("paused", False)
            body["spec"] = {"replicas": replicas, "paused": paused, "template": {"spec": pod}}
        elif ref.kind == POD:
            limits = [it.get("resources", {}).get("limits", {}) for it in obj["spec"].get("containers", [])]
            body["spec"] = {"containers": [{"resources": {"limits": each}} for each in limits]}
            body["spec"]["volumes"] = _secret_volumes(obj["spec"])
            body["spec"] |= {it: obj["spec"].get(it, []) for it in ("resourceClaims", "schedulingGates")}
        elif ref.kind == JOB:
            del body["spec"]
        elif ref.kind == SERVICE:
            identity.append(metadata.get("annotations"))
        elif ref.kind == SECRET:
            # `kubectl apply` repeats the data in an annotation.
            metadata.pop("annotations", None)
            body = {"metadata": metadata}
        return cls(ref, body, digest([identity, content]))

    @property
    def metadata(self) -> Object:
        metadata: Object = self.body["metadata"]
        return metadata

    @property
    def uid(self) -> str:
        uid: str = self.metadata["uid"]
        return uid

    @property
    def is_deleting(self) -> bool:
        return "deletionTimestamp" in self.metadata

    @property
    def controller(self) -> Object:
        """The reference to the owner that manages this object. Empty if it has none."""
        return next((it for it in self.metadata.get("ownerReferences", []) if it.get("controller")), {})

    @property
    def replicas(self) -> int | None:
        """A Deployment's size, or the one that a peers' Service has for its group. None if it has none."""
        if self.ref.kind == DEPLOYMENT:
            return int(self.body["spec"]["replicas"])
        size = self.metadata.get("annotations", {}).get(REPLICAS_ANNOTATION, "")
        return min(int(size), MAX_REPLICAS) if re.fullmatch("[0-9]{1,9}", size) else None

    @property
    def deployment_name(self) -> str:
        """For a pod: its ReplicaSet's name without the template's hash."""
        name: str = self.controller.get("name", "")
        return name.rpartition("-")[0]

    @property
    def mounted_secrets(self) -> dict[str, str]:
        """For a pod or its owner: the name of each Secret that is a volume, by the volume's name."""
        pod = self.body["spec"]["template"]["spec"] if self.ref.kind in _TEMPLATED else self.body["spec"]
        return {volume["name"]: volume["secret"]["secretName"] for volume in pod["volumes"]}

    @property
    def pool(self) -> ObjectRef | None:
        """The pool that this is, or is labelled with."""
        if self.ref.kind == POOL:
            return self.ref
        name = self.metadata.get("labels", {}).get(POOL_LABEL)
        return ObjectRef(POOL, self.ref.namespace, name) if name and self.ref.kind.namespaced else None


def _secret_volumes(pod: Object) -> list[Object]:
    return [
        {"name": volume["name"], "secret": {"secretName": volume["secret"].get("secretName", "")}}
        for volume in pod.get("volumes", ())
        if "secret" in volume
    ]


class InformerCache:
    """The latest version of every watched object, indexed by kind and by pool."""

    def __init__(self) -> None:
        self._objects: defaultdict[Kind, dict[ObjectRef, CachedObject]] = defaultdict(dict)
        self._by_pool: dict[ObjectRef | None, set[ObjectRef]] = {}
        self._watched_since_listing: set[ObjectRef] = set()

    def get(self, ref: ObjectRef) -> CachedObject | None:
        return self._objects[ref.kind].get(ref)

    def all(self, kind: Kind) -> list[CachedObject]:
        return list(self._objects[kind].values())

    def of_pool(self, pool: ObjectRef, *kinds: Kind) -> list[CachedObject]:
        return [self._objects[ref.kind][ref] for ref in self._by_pool.get(pool, ()) if ref.kind in kinds]

    def record(self, obj: Object, *, deleted: bool = False) -> list[CachedObject]:
        """Records a watch event. Returns the object's old and new versions, where they exist."""
        cached = CachedObject.of(obj)
        self._watched_since_listing.add(cached.ref)
        old = self.get(cached.ref)
        if deleted and old and old.uid != cached.uid:
            return []  # Events are ordered by uid only: this name has a newer object already.
        return self._set(cached.ref, None if deleted else cached)

    async def replace(self, kind: Kind, listing: AsyncIterable[Object]) -> None:
        """Replaces all objects of a kind with a list. What a watch reports meanwhile is newer, and wins."""
        self._watched_since_listing.clear()
        listed = {cached.ref: cached async for cached in (CachedObject.of(obj) async for obj in listing)}
        for ref in (listed.keys() | self._objects[kind].keys()) - self._watched_since_listing:
            self._set(ref, listed.get(ref))

    def _set(self, ref: ObjectRef, new: CachedObject | None) -> list[CachedObject]:
        old = self._objects[ref.kind].pop(ref, None)
        if old:
            self._by_pool[old.pool].remove(ref)
            if not self._by_pool[old.pool]:
                del self._by_pool[old.pool]
        if new:
            self._objects[ref.kind][ref] = new
            self._by_pool.setdefault(new.pool, set()).add(ref)
        return [cached for cached in (old, new) if cached]
