"""Reads and creates Secrets for a pool.

A Secret's data is never kept. Only values derived from it are cached, while it is known to be unchanged.
"""

import base64
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from tercet_operator.kube.kinds import SECRET, Object
from tercet_operator.kube.scope import PoolScope

_WATCHED_SECONDS = 60.0

_Value = TypeVar("_Value")


class SecretReading(NamedTuple, Generic[_Value]):
    """A value derived from a Secret, and the Secret's `resourceVersion`."""

    version: str
    value: _Value


class SecretReader(Generic[_Value]):
    """A cache of values derived from Secrets. It reads a watched Secret when it changes, and polls others."""

    def __init__(self, scope: PoolScope, poll_seconds: float, derive: Callable[[Object], _Value]) -> None:
        self._scope = scope
        self._poll_seconds = poll_seconds
        self._derive = derive
        self._known: dict[str, tuple[float, bool, SecretReading[_Value]]] = {}
        """For each Secret: when the entry expires, whether the Secret was watched, and the value."""

    async def read(self, name: str) -> SecretReading[_Value] | None:
        """None if there is no such Secret."""
        now, watched = time.monotonic(), self._scope.get(SECRET, name)
        self._known = {it: known for it, known in self._known.items() if now < known[0]}
        if name in self._known:
            _, was_watched, reading = self._known[name]
            if watched.metadata["resourceVersion"] == reading.version if watched else not was_watched:
                return reading
        if not (secret := await self._scope.client.get(self._scope.ref_to(SECRET, name))):
            return None
        reading = SecretReading(secret["metadata"]["resourceVersion"], self._derive(secret))
        expires = now + (_WATCHED_SECONDS if watched else self._poll_seconds)
        self._known[name] = expires, bool(watched), reading
        return reading


async def ensure_token(scope: PoolScope, metadata: Object, entry: str, prefix: str) -> None:
    """Creates a Secret that holds one random token, unless the Secret exists."""
    ref = scope.ref_to(SECRET, metadata["name"])
    if not (scope.cache.get(ref) or await scope.client.get(ref)):
        data = encode_data({entry: f"{prefix}-{secrets.token_urlsafe(32)}".encode()})
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
        await scope.client.create(SECRET, secret)


def decode_data(secret: Object) -> dict[str, bytes]:
    return {name: base64.b64decode(text) for name, text in (secret.get("data") or {}).items()}


def encode_data(entries: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(value).decode() for name, value in entries.items()}
