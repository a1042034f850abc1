"""The credentials that prove a process belongs to its pool: shared secrets, and a certificate for mutual TLS.

A caller sends all its secrets, and is admitted if the server has one of them. The files are read again every
second. Pods see a rotation at different times, so a removed secret stays valid for `GRACE_SECONDS`.
"""

import asyncio
import hmac
import logging
import re
import ssl
import time
from collections.abc import Iterable
from typing import Self

from tercet_core.errors import ManifestError, TercetError
from tercet_core.runtime.loopback import is_loopback
from tercet_core.runtime.tls import PoolCertificate, read_certificate
from tercet_core.settings.process import CredentialSettings

log = logging.getLogger(__name__)

GRACE_SECONDS = 300.0
"""Longer than a kubelet takes to update a mounted Secret."""
MAX_SECRETS = 8
_SECRET = re.compile(r"[!-~]{16,256}")
_POLL_SECONDS = 1.0


class PoolCredentials:
    """One process's copy of the pool's secrets and certificate. With no secret, it admits everyone."""

    def __init__(self, settings: CredentialSettings | None = None) -> None:
        """Raises TercetError if the files cannot be used."""
        self._settings = settings = settings or CredentialSettings()
        self._retired: dict[str, float] = {}
        self._current = self.secrets = _read_secrets(settings)
        """The current secrets, followed by removed ones that are still valid."""
        self.tls = _read_tls(settings, None)

    @classmethod
    def for_server(cls, settings: CredentialSettings, host: str) -> Self:
        credentials = cls(settings)
        if not credentials.secrets and not is_loopback(host):
            raise ManifestError(f"a worker on {host} needs the pool's secret; set trust.secrets_dir")
        return credentials

    def admits(self, offered: Iterable[str]) -> bool:
        """Whether one of the offered secrets is the pool's. It compares in constant time."""
        given = [text.encode(errors="replace") for text in offered][: 2 * MAX_SECRETS]
        matches = [hmac.compare_digest(own.encode(), other) for own in self.secrets for other in given]
        return any(matches) or not self.secrets

    def server_context(self) -> ssl.SSLContext | None:
        """A listener's TLS context. Each new connection gets the latest certificate and authorities."""

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            if self.tls:
                connection.context = self.tls.server

        if self.tls is None:
            return None
        self.tls.server.sni_callback = choose
        return self.tls.server

    async def watch(self) -> None:
        """Reloads the files until cancelled. A read that fails keeps the old values, and is logged once."""
        last_error = ""
        while self._settings.secrets_dir or self._settings.tls_dir:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await asyncio.to_thread(self.reload, time.monotonic())
                last_error = ""
            except TercetError as error:
                if last_error != (last_error := str(error)):
                    log.error("keeping the pool's previous credentials: %s", last_error)

    def reload(self, now: float) -> None:
        try:
            self._reload_secrets(now)
        finally:
            if (tls := _read_tls(self._settings, self.tls)) != self.tls:
                self.tls = tls
                log.info("reloaded the pool's certificate")

    def _reload_secrets(self, now: float) -> None:
        previous = self._current
        try:
            self._current = _read_secrets(self._settings)
        finally:
            retired = self._retired | dict.fromkeys(previous, now + GRACE_SECONDS)
            self._retired = {it: end for it, end in retired.items() if end > now and it not in self._current}
            self.secrets = (*self._current, *list(self._retired)[-MAX_SECRETS:])
        if self._current != previous:
            log.info("reloaded the pool's secrets")


def _read_secrets(settings: CredentialSettings) -> tuple[str, ...]:
    if (folder := settings.secrets_dir) is None:
        return (settings.secret,) if settings.secret else ()
    try:
        # Kubernetes keeps its own entries under dotted names.
        files = [it for it in sorted(folder.iterdir()) if it.is_file() and it.name[0] != "."]
        found = {it.name: it.read_bytes().decode("utf-8-sig", "replace").strip() for it in files}
    except OSError as error:
        raise TercetError(f"cannot read the pool's secret in {error.filename}: {error.strerror}") from None
    for name, secret in found.items():
        if secret and not _SECRET.fullmatch(secret):
            raise TercetError(f"the pool's secret {name!r} must be 16 to 256 visible ASCII characters")
    secrets = tuple(dict.fromkeys(filter(None, found.values())))
    if not 0 < len(secrets) <= MAX_SECRETS:
        raise TercetError(f"{folder} must hold 1 to {MAX_SECRETS} secrets, and has {len(secrets)}")
    return secrets


def _read_tls(settings: CredentialSettings, known: PoolCertificate | None) -> PoolCertificate | None:
    return read_certificate(settings.tls_dir, settings.tls_name, known) if settings.tls_dir else None
