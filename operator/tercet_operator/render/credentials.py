"""Gives pods the pool's secret and certificate: the Secrets, their volumes, and the settings for them."""

from pathlib import Path
from typing import TypeVar

from tercet_core.resources.pool import InferencePool
from tercet_core.runtime.tls import TLS_FILES
from tercet_core.settings.process import CredentialSettings, ServerSettings, ToolSettings, TransportSettings
from tercet_operator.kube import names
from tercet_operator.kube.kinds import Object
from tercet_operator.render import pods
from tercet_operator.render.transports import PLAINTEXT, issued_transport, secret_of, transports_of

SECRET_ENTRY = "current"
_MEMBERS, _SECRETS_DIR = "members", Path("/etc/tercet/members")
# A gateway can have a user's certificate and the operator's at once, so each has its own volume and folder.
_OWN, _ISSUED = "mutual-tls", "members-tls"
TLS_VOLUMES = {_OWN: Path("/etc/tercet/tls"), _ISSUED: Path("/etc/tercet/members-tls")}
VOLUMES = (_MEMBERS, *TLS_VOLUMES)

_Settings = TypeVar("_Settings", bound=ServerSettings | ToolSettings)


def managed_secrets(pool: InferencePool) -> set[str]:
    """The names of the Secrets that the operator creates for the pool."""
    name, auth = pool.metadata.name, pool.spec.gateway.auth
    managed = {names.members_secret_name(name)}
    if auth.mode == "apiKey" and not auth.secret_name:
        managed.add(names.keys_secret_name(name))
    if issued_transport(pool) in transports_of(pool).gateways:
        managed.add(names.certificate_secret_name(name))
    return managed


def workers_use_tls(pool: InferencePool) -> bool:
    return transports_of(pool).workers != PLAINTEXT


def with_credentials(pool: InferencePool, settings: _Settings) -> _Settings:
    workers = _transport(pool, transports_of(pool).workers)
    trust = CredentialSettings(secrets_dir=_SECRETS_DIR, tls_dir=workers.tls_dir, tls_name=workers.tls_name)
    return settings.model_copy(update={"trust": trust})  # type: ignore[return-value]


def gateway_transports(pool: InferencePool) -> tuple[TransportSettings, ...]:
    """Empty if gateways need only the workers' transport, which `with_credentials` gives them."""
    transports = transports_of(pool).gateways
    return tuple(_transport(pool, it) for it in transports) if len(transports) > 1 else ()


def mount_credentials(pool: InferencePool, pod: Object, *, gateway: bool = False) -> None:
    members, transports = names.members_secret_name(pool.metadata.name), transports_of(pool)
    pods.mount(pod, _MEMBERS, _SECRETS_DIR, {"secret": {"secretName": members}})
    for transport in transports.gateways if gateway else [transports.workers]:
        if secret := secret_of(transport):
            source: Object = {"secretName": secret}
            if (volume := _volume(pool, transport)) == _ISSUED:
                # That Secret also holds the next key, which no pod needs yet.
                source["items"] = [{"key": entry, "path": entry} for entry in TLS_FILES]
            pods.mount(pod, volume, TLS_VOLUMES[volume], {"secret": source})


def _transport(pool: InferencePool, name: str) -> TransportSettings:
    if name == PLAINTEXT:
        return TransportSettings(name=name)
    host = names.host(pool.metadata.name, pool.metadata.namespace)
    return TransportSettings(name=name, tls_dir=TLS_VOLUMES[_volume(pool, name)], tls_name=host)


def _volume(pool: InferencePool, transport: str) -> str:
    return _ISSUED if transport == issued_transport(pool) else _OWN
