"""The ways in which a gateway may connect to workers: mutual TLS with some certificate, or plaintext.

A worker speaks exactly one of them. The settings list several while a pool changes from one to another.
"""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from tercet_core.errors import TercetError
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.tls import PoolCertificate, read_certificate
from tercet_core.settings.process import GatewaySettings, TransportSettings

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class WorkerTransport:
    """One of the settings' transports, with its current credentials. `open_channel` takes it."""

    def __init__(self, settings: TransportSettings, credentials: PoolCredentials) -> None:
        self.settings = settings
        self.listed = True
        """False once the settings have dropped it. Connections that use it must then end."""
        self.tls: PoolCertificate | None = None
        """The last certificate that could be read."""
        self.error = ""
        """Why the certificate's files could not be read the last time."""
        self._credentials = credentials
        self.reload()

    @property
    def usable(self) -> bool:
        return self.listed and (self.tls is not None or self.settings.tls_dir is None)

    @property
    def secrets(self) -> Sequence[str]:
        return self._credentials.secrets if self.usable else ()

    @property
    def scheme(self) -> str:
        return "https" if self.settings.tls_dir else "http"

    def http_options(self) -> dict[str, Any]:
        """The keyword arguments for an aiohttp request."""
        return {"ssl": self.tls.client, "server_hostname": self.tls.name} if self.tls else {}

    def reload(self) -> None:
        if (folder := self.settings.tls_dir) is None:
            return
        try:
            tls = read_certificate(folder, self.settings.tls_name, self.tls)
        except TercetError as error:
            if self.error != str(error):
                result = "keeping the previous certificate of" if self.tls else "leaving out"
                log.warning("%s the transport %s: %s", result, self.settings.name, error)
            self.error = str(error)
            return
        if self.tls and tls is not self.tls:
            log.info("reloaded the certificate of the transport %s", self.settings.name)
        self.tls, self.error = tls, ""


class WorkerTransports:
    """All of a gateway's transports, in the order in which it tries them."""

    def __init__(self, credentials: PoolCredentials) -> None:
        """Only the secrets of `credentials` are used. Until `configure` is called, plaintext is listed."""
        self._credentials = credentials
        self.listed = [WorkerTransport(TransportSettings(name="plaintext"), credentials)]

    @property
    def usable(self) -> list[WorkerTransport]:
        return [transport for transport in self.listed if transport.usable]

    def configure(self, settings: GatewaySettings) -> None:
        """A transport that stays, under any name and in any place, keeps its connections."""
        trust = settings.trust
        name = "tls" if trust.tls_dir else "plaintext"
        default = TransportSettings(name=name, tls_dir=trust.tls_dir, tls_name=trust.tls_name)
        before = {_identity(transport.settings): transport for transport in self.listed}
        self.listed = []
        for entry in settings.transports or [default]:
            transport = before.pop(_identity(entry), None) or WorkerTransport(entry, self._credentials)
            transport.settings = entry
            self.listed.append(transport)
        for transport in before.values():
            transport.listed = False

    def faults(self) -> list[str]:
        """What is wrong with this gateway's own certificates."""
        found = (it.tls.fault() for it in self.listed if it.tls)
        return [f"the gateway's certificate {fault}" for fault in found if fault]

    async def follow(self) -> None:
        """Reads renewed certificates, until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for transport in self.listed:
                if transport.settings.tls_dir:
                    await asyncio.to_thread(transport.reload)


def _identity(settings: TransportSettings) -> object:
    return settings.tls_dir and (settings.tls_dir, settings.tls_name)
