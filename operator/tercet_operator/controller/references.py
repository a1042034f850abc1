"""Checks that the Secrets, ConfigMaps and claims that a pool's pods refer to exist.

A pod that waits for a volume does not say so in its status. These objects are the users' and lack our label,
so they are not watched either, and are fetched by name.
"""

import time
from collections.abc import Iterator

from tercet_core.engines.group import worker_groups
from tercet_core.resources.pool import InferencePool
from tercet_operator.kube.kinds import CLAIM, CONFIG_MAP, SECRET, Kind, Object, ObjectRef
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.credentials import managed_secrets
from tercet_operator.render.pool import pod_specs
from tercet_operator.render.transports import secret_of, transports_of
from tercet_operator.status.ready import ReadyCondition, Reason, recorded_ready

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
    """Looks up the objects that one pool's pods need, and remembers for a while which ones exist."""

    def __init__(self, scope: PoolScope) -> None:
        self._scope = scope
        self._found_at: dict[ObjectRef, float] = {}

    async def first_missing(
        self, pool: InferencePool, objects: list[Object], *, was_ready: bool
    ) -> ReadyCondition | None:
        """The first object that a pod in `objects` cannot start without."""
        last = recorded_ready(pool.status)
        if was_ready and last and last.reason in (Reason.SERVING, Reason.SCALED_TO_ZERO):
            return None  # It has all its pods, so the requests are saved.
        # The wanted certificate has been checked already, and an outgoing one is not needed for long.
        certificates = filter(None, map(secret_of, transports_of(pool).gateways))
        skipped = {self._scope.ref_to(SECRET, name) for name in (*managed_secrets(pool), *certificates)}
        skipped |= set(map(ObjectRef.of, objects))
        disabled = {group.name for group in worker_groups(pool.spec) if not group.enabled}
        for workload, pod in pod_specs(objects).items():
            for kind, name in () if workload in disabled else referenced_objects(pod):
                ref = self._scope.ref_to(kind, name)
                if ref not in skipped and not await self._exists(ref):
                    return ReadyCondition(_REASONS[kind], f"{workload} needs the {ref}, which does not exist")
        return None

    async def _exists(self, ref: ObjectRef) -> bool:
        now = time.monotonic()
        self._found_at = {it: at for it, at in self._found_at.items() if now - at < _TRUSTED_SECONDS}
        if ref in self._found_at or self._scope.cache.get(ref):
            return True
        if await self._scope.client.get(ref):
            self._found_at[ref] = now
        return ref in self._found_at


def referenced_objects(part: object) -> Iterator[tuple[Kind, str]]:
    """The objects that a pod spec requires in its variables, `envFrom` and volumes, projected ones too."""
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
