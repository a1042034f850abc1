"""The Secrets, ConfigMaps and claims that a pool's pods name, and whether they exist.

A pod that waits for a volume does not say so in its status. These objects are the users' and lack our label,
so no watch shows them either: they are asked for by name.
"""

import time
from collections.abc import Collection, Iterator, Mapping

from tercet_operator.kube.cache import InformerCache
from tercet_operator.kube.client import KubeClient
from tercet_operator.kube.kinds import CLAIM, CONFIG_MAP, SECRET, Kind, ObjectRef
from tercet_operator.kube.names import Role
from tercet_operator.render import Object
from tercet_operator.status.ready import ReadyCondition, Reason

_REASONS = {SECRET: Reason.MISSING_SECRET, CONFIG_MAP: Reason.MISSING_CONFIG_MAP, CLAIM: Reason.MISSING_CLAIM}
_SOURCES = {
    "secret": SECRET,
    "secretRef": SECRET,
    "secretKeyRef": SECRET,
    "configMap": CONFIG_MAP,
    "configMapRef": CONFIG_MAP,
    "configMapKeyRef": CONFIG_MAP,
    "persistentVolumeClaim": CLAIM,
}
_TRUSTED_SECONDS = 30.0


class ReferenceChecker:
    def __init__(self, api: KubeClient, cache: InformerCache, namespace: str | None) -> None:
        self._api = api
        self._cache = cache
        self._namespace = namespace
        self._found_at: dict[ObjectRef, float] = {}

    async def missing(
        self, pods: Mapping[Role, Object], ours: Collection[ObjectRef]
    ) -> ReadyCondition | None:
        """The first object that one of these pod specs cannot start without. `ours` are about to be made."""
        now = time.monotonic()
        self._found_at = {ref: at for ref, at in self._found_at.items() if now - at < _TRUSTED_SECONDS}
        for role, pod in pods.items():
            for kind, name in referenced_objects(pod):
                ref = ObjectRef(kind, self._namespace, name)
                if ref in ours or ref in self._found_at or self._cache.get(ref):
                    continue
                if not await self._api.get(ref):
                    return ReadyCondition(_REASONS[kind], f"{role} needs the {ref}, which does not exist")
                self._found_at[ref] = now
        return None


def referenced_objects(part: object) -> Iterator[tuple[Kind, str]]:
    """From variables, `envFrom` and volumes, projected ones too. Optional ones are left out."""
    if isinstance(part, list):
        for item in part:
            yield from referenced_objects(item)
    elif isinstance(part, dict):
        for field, value in part.items():
            if field not in _SOURCES or not isinstance(value, dict):
                yield from referenced_objects(value)
            elif not value.get("optional"):
                name = value.get("name") or value.get("secretName") or value.get("claimName")
                if name and isinstance(name, str):
                    yield _SOURCES[field], name
