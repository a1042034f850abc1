"""Creates and renews a pool's Secrets, and reads those that users provide.

A Secret's data is never kept. Only values derived from it are cached, while it is known to be unchanged.
"""

import base64
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Generic, NamedTuple, TypeVar

from tercet_core.resources.base import GROUP
from tercet_core.resources.pool import InferencePool
from tercet_core.runtime.api_keys import DEFAULT_TENANT, ApiKeys
from tercet_operator.controller import certificates
from tercet_operator.controller.owned import NameConflictError
from tercet_operator.kube import names
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.kinds import SECRET, Object, ObjectRef
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.credentials import SECRET_ENTRY, tls_name
from tercet_operator.render.objects import owned_object
from tercet_operator.render.transports import issued_transport, transports_of

log = logging.getLogger(__name__)

CERTIFICATE_TYPE = f"{GROUP}/certificate"
"""The chart's admission policy lets the operator change the data of no other type of Secret."""
RENEW_AT_ANNOTATION = f"{GROUP}/renew-at"
_INSTANCE_LABEL = "app.kubernetes.io/instance"
"""Argo CD may take an object with this label and no owner for its own, and prune it."""
_WATCHED_SECONDS = 60.0

_Value = TypeVar("_Value")


class SecretReading(NamedTuple, Generic[_Value]):
    """A value derived from a Secret, and the Secret's `resourceVersion`."""

    version: str
    value: _Value


def managed_secrets(pool: InferencePool) -> set[str]:
    """The names of the Secrets that the operator creates for the pool."""
    name, auth = pool.metadata.name, pool.spec.gateway.auth
    managed = {names.members_secret_name(name)}
    if auth.mode == "apiKey" and not auth.secret_name:
        managed.add(names.keys_secret_name(name))
    if issued_transport(pool) in transports_of(pool).gateways:
        managed.add(names.certificate_secret_name(name))
    return managed


class PoolSecrets:
    """Creates, renews and reads one pool's Secrets."""

    def __init__(self, scope: PoolScope, fresh_seconds: float) -> None:
        self._scope = scope
        self._api = scope.client
        self._pool = scope.ref
        self._keys = _SecretReader[ApiKeys](scope, fresh_seconds)
        self._faults = _SecretReader[str | None](scope, fresh_seconds)
        self._renewals = _SecretReader[datetime](scope, fresh_seconds)

    async def keys(self, name: str) -> SecretReading[ApiKeys] | None:
        """None if there is no such Secret."""
        return await self._keys.read(self._ref(name), lambda secret: ApiKeys.parse(_entries(secret)))

    async def certificate_fault(self, pool: InferencePool, name: str) -> SecretReading[str | None] | None:
        """What is wrong with a user's certificate, if anything. None if there is no such Secret."""
        return await self._faults.read(
            self._ref(name), lambda secret: certificates.certificate_fault(_entries(secret), tls_name(pool))
        )

    async def ensure_keys(self) -> None:
        """Creates the API keys' Secret once. It has no owner, so that users' keys outlive the pool."""
        ref = self._ref(names.keys_secret_name(self._pool.name))
        if not await self._exists(ref):
            labels = names.labels(self._pool.name, "gateway")
            del labels[_INSTANCE_LABEL]
            metadata = {"name": ref.name, "namespace": ref.namespace, "labels": labels}
            data = {DEFAULT_TENANT: f"sk-{secrets.token_urlsafe(32)}".encode()}
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": _data(data)}
            await self._api.create(SECRET, secret)

    async def disown_keys(self) -> None:
        """Removes the pool's owner reference from its keys' Secret, where an earlier operator put one."""
        secret, kind = self._scope.get(SECRET, names.keys_secret_name(self._pool.name)), self._pool.kind
        pool = {"apiVersion": kind.api_version, "kind": kind.name, "name": self._pool.name}
        if secret and pool.items() <= secret.controller.items():
            others = [owner for owner in secret.metadata["ownerReferences"] if owner != secret.controller]
            change = {"ownerReferences": others, "labels": {_INSTANCE_LABEL: None}}
            version = {"resourceVersion": secret.metadata["resourceVersion"]}
            await self._api.merge(secret.ref, {"metadata": change | version})

    def check_not_inherited(self, pool: InferencePool) -> None:
        """Raises a conflict while a deleted pool of this name has Secrets, so that no pod gets them."""
        for name in managed_secrets(pool):
            owner = secret.controller if (secret := self._scope.get(SECRET, name)) else {}
            if owner.get("kind") == self._pool.kind.name and owner["uid"] != pool.metadata.uid:
                raise KubeApiError(HTTPStatus.CONFLICT, f"{self._ref(name)} is being deleted")

    async def ensure_members(self, pool: InferencePool) -> None:
        name = names.members_secret_name(self._pool.name)
        if not await self._exists(self._ref(name)):
            data = _data({SECRET_ENTRY: f"tp-{secrets.token_urlsafe(32)}".encode()})
            await self._api.create(
                SECRET, owned_object(pool, "gateway", "v1", "Secret", name=name, data=data)
            )

    async def ensure_certificate(self, pool: InferencePool) -> bool:
        """Issues or renews the certificate if that is due. Returns whether it did."""
        ref, now = self._ref(names.certificate_secret_name(self._pool.name)), datetime.now(UTC)
        due = await self._renewals.read(ref, lambda secret: _renewal_time(secret, now))
        if due and now < due.value:
            return False
        live = await self._api.get(ref)
        if live and now < _renewal_time(live, now):
            return False
        data = _data(certificates.renewed(_entries(live or {}), tls_name(pool), now))
        annotations = {RENEW_AT_ANNOTATION: f"{now + certificates.RENEWAL_PERIOD:%Y-%m-%dT%H:%M:%SZ}"}
        if live:
            metadata = {"resourceVersion": live["metadata"]["resourceVersion"], "annotations": annotations}
            await self._api.merge(ref, {"metadata": metadata, "data": data})
            log.info("%s: renewed the certificate", self._pool)
        else:
            secret = owned_object(
                pool, "gateway", "v1", "Secret", name=ref.name, type=CERTIFICATE_TYPE, data=data
            )
            secret["metadata"]["annotations"] = annotations
            await self._api.create(SECRET, secret)
        return True

    async def _exists(self, ref: ObjectRef) -> bool:
        return bool(self._scope.cache.get(ref) or await self._api.get(ref))

    def _ref(self, name: str) -> ObjectRef:
        return self._scope.ref_to(SECRET, name)


class _SecretReader(Generic[_Value]):
    """A cache of values derived from Secrets. It reads a watched Secret when it changes, and polls others."""

    def __init__(self, scope: PoolScope, fresh_seconds: float) -> None:
        self._scope = scope
        self._fresh_seconds = fresh_seconds
        self._known: dict[ObjectRef, tuple[float, bool, SecretReading[_Value]]] = {}
        """For each Secret: when the entry expires, whether the Secret was watched, and the value."""

    async def read(self, ref: ObjectRef, derive: Callable[[Object], _Value]) -> SecretReading[_Value] | None:
        now, watched = time.monotonic(), self._scope.cache.get(ref)
        self._known = {it: known for it, known in self._known.items() if now < known[0]}
        if ref in self._known:
            _, was_watched, reading = self._known[ref]
            if watched.metadata["resourceVersion"] == reading.version if watched else not was_watched:
                return reading
        if not (secret := await self._scope.client.get(ref)):
            return None
        reading = SecretReading(secret["metadata"]["resourceVersion"], derive(secret))
        expires = now + (_WATCHED_SECONDS if watched else self._fresh_seconds)
        self._known[ref] = expires, bool(watched), reading
        return reading


def _renewal_time(secret: Object, now: datetime) -> datetime:
    """When the certificate is due for renewal: `now` if the Secret is damaged."""
    if secret.get("type") != CERTIFICATE_TYPE:
        raise NameConflictError(
            f"{ObjectRef.of(secret)} exists and is not this pool's; remove it, or give it another name"
        )
    if certificates.is_intact(_entries(secret), now):
        with suppress(KeyError, ValueError):
            due = secret["metadata"]["annotations"][RENEW_AT_ANNOTATION]
            return datetime.fromisoformat(due).astimezone(UTC)
    return now


def _entries(secret: Object) -> dict[str, bytes]:
    return {name: base64.b64decode(text) for name, text in (secret.get("data") or {}).items()}


def _data(entries: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(value).decode() for name, value in entries.items()}
