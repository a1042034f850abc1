"""Following the settings file and the API keys. What cannot be read changes nothing, and is logged once.

Files are polled: Kubernetes replaces a mounted file by swapping links, which file watchers easily miss.
"""

import asyncio
import logging
from pathlib import Path

from tercet_core.errors import ManifestError, TercetError
from tercet_core.settings import GatewaySettings
from tercet_gateway.gateway import Gateway
from tercet_gateway.keys import Keys, read_keys

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


def keys_for(settings: GatewaySettings) -> Keys | None:
    return read_keys(settings.keys_dir) if settings.keys_dir else None


class Reloader:
    def __init__(self, gateway: Gateway, settings_file: Path | None) -> None:
        self._gateway = gateway
        self._file = settings_file
        self._complaints: dict[str, str] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            # Apart, so that a broken settings file cannot keep a revoked key alive.
            for what, reload in (("settings", self._reload_settings), ("keys", self._reload_keys)):
                try:
                    await reload()
                except TercetError as error:
                    self._complain(what, str(error))
                else:
                    self._complaints.pop(what, None)

    async def _reload_settings(self) -> None:
        if self._file is None:
            return
        old, new = self._gateway.settings, await asyncio.to_thread(_read_settings, self._file)
        if new != old:
            self._gateway.configure(new, await asyncio.to_thread(keys_for, new))
            log.info("reloaded the settings")
            if (new.host, new.port, new.metrics_port) != (old.host, old.port, old.metrics_port):
                log.warning("a new host or port takes effect only after a restart")

    async def _reload_keys(self) -> None:
        settings = self._gateway.settings
        keys = await asyncio.to_thread(keys_for, settings) if settings.keys_dir else None
        if keys != self._gateway.keys:
            self._gateway.configure(self._gateway.settings, keys)
            log.info("reloaded the API keys")

    def _complain(self, what: str, message: str) -> None:
        self._gateway.metrics.reload_failures.labels(what).inc()
        if self._complaints.get(what) != message:
            self._complaints[what] = message
            log.error("keeping the previous %s: %s", what, message)


def _read_settings(file: Path) -> GatewaySettings:
    try:
        return GatewaySettings.from_json(file.read_bytes())
    except OSError as error:
        raise ManifestError(f"cannot read {file}: {error.strerror}") from None
