"""Reloads the settings file and the API keys. Each error in them is logged once.

Settings that cannot be read change nothing. Keys that cannot be read are not valid, since deleting a file is
one way to revoke them.

Files are polled: Kubernetes replaces a mounted file by swapping links, which file watchers easily miss.
"""

import asyncio
import logging
from pathlib import Path

from tercet_core.errors import ManifestError, TercetError
from tercet_core.runtime.api_keys import ApiKeys, shared_key_errors, unknown_tenant_errors
from tercet_core.settings.process import GatewaySettings
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.tenants.keys import UnreadableKeysError, read_keys

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


def keys_for(settings: GatewaySettings) -> ApiKeys | None:
    return read_keys(settings.keys_dir) if settings.keys_dir else None


class SettingsReloader:
    """Polls the settings file and the API keys, and reconfigures the gateway when they change."""

    def __init__(self, gateway: Gateway, settings_file: Path | None) -> None:
        self._gateway = gateway
        self._file = settings_file
        self._errors: dict[str, str] = {}
        self._checked: tuple[GatewaySettings, ApiKeys | None] | None = None

    async def run(self) -> None:
        """Begins once the models have loaded, and raises the error of one that cannot be."""
        await self._gateway.models.first_load()
        while True:
            self._check_tenants()
            await asyncio.sleep(_POLL_SECONDS)
            # Separately, so that a broken settings file cannot keep a revoked key alive.
            for what, reload, outcome in (
                ("settings", self._reload_settings, "keeping the previous settings"),
                ("keys", self._reload_keys, "refusing some keys"),
            ):
                try:
                    await reload()
                except TercetError as error:
                    self._gateway.metrics.reload_failures.labels(what).inc()
                    if self._errors.get(what) != str(error):
                        self._errors[what] = str(error)
                        log.error("%s: %s", outcome, error)
                else:
                    self._errors.pop(what, None)

    async def _reload_settings(self) -> None:
        if self._file is None:
            return
        old, new = self._gateway.settings, await asyncio.to_thread(_read_settings, self._file)
        if new != old:
            keys, _ = await _readable_keys(new)
            self._gateway.configure(new, keys)
            log.info("reloaded the settings")
            if (new.host, new.port, new.metrics_port) != (old.host, old.port, old.metrics_port):
                log.warning("a new host or port takes effect only after a restart")

    async def _reload_keys(self) -> None:
        keys, failure = await _readable_keys(self._gateway.settings)
        # An editor or a kubelet that swaps a file can make one read fail, so only two failures revoke.
        if keys != self._gateway.keys and (not failure or "keys" in self._errors):
            self._gateway.configure(self._gateway.settings, keys)
            log.info("reloaded the API keys")
        if failure:
            raise failure

    def _check_tenants(self) -> None:
        settings, keys = current = self._gateway.settings, self._gateway.keys
        if current == self._checked:
            return
        self._checked = current
        listed = dict.fromkeys([*settings.flex_tenants, *settings.tenant_caps])
        unknown = unknown_tenant_errors(listed, keys, has_header=bool(settings.tenant_header))
        for warning in (*shared_key_errors(keys or ApiKeys()), *unknown):
            log.warning("%s", warning)


async def _readable_keys(settings: GatewaySettings) -> tuple[ApiKeys | None, UnreadableKeysError | None]:
    try:
        return await asyncio.to_thread(keys_for, settings) if settings.keys_dir else None, None
    except UnreadableKeysError as error:
        return error.rest, error


def _read_settings(file: Path) -> GatewaySettings:
    try:
        return GatewaySettings.from_json(file.read_bytes())
    except OSError as error:
        raise ManifestError(f"cannot read {file}: {error.strerror}") from None
