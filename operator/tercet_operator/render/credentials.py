"""Gives pods the pool's secret and certificate: the volumes, and the settings that point to them."""

from pathlib import Path
from typing import NamedTuple, TypeVar

from tercet_core.resources.pool import InferencePool
from tercet_core.runtime.tls import TLS_FILES
from tercet_core.settings.process import (
    GRPC_PORT,
    HEALTH_PORT,
    LIVENESS_SERVICE,
    CredentialSettings,
    ServerSettings,
    ToolSettings,
    TransportSettings,
)
from tercet_operator.kube import names
from tercet_operator.kube.kinds import Object
from tercet_operator.render import pods
from tercet_operator.render.transports import PLAINTEXT, issued_transport, secret_of, transports_of


class _CertificateMount(NamedTuple):
    """Where a pod has a certificate. A gateway can have both kinds, so each has its own place."""

    volume: str
    folder: Path


SECRET_ENTRY = "current"
_MEMBERS, _SECRETS_DIR = "members", Path("/etc/tercet/members")
_OWN = _CertificateMount("mutual-tls", Path("/etc/tercet/tls"))
_ISSUED = _CertificateMount("members-tls", Path("/etc/tercet/members-tls"))
TLS_VOLUMES = (_OWN.volume, _ISSUED.volume)
VOLUMES = (_MEMBERS, *TLS_VOLUMES)

_Settings = TypeVar("_Settings", bound=ServerSettings | ToolSettings)


def tls_dir(pool: InferencePool) -> Path | None:
    """Where workers have their certificate. None: they accept plaintext."""
    return _transport(pool, transports_of(pool).workers).tls_dir


def tls_name(pool: InferencePool) -> str:
    return names.host(pool.metadata.name, pool.metadata.namespace or "default")


def with_credentials(pool: InferencePool, settings: _Settings) -> _Settings:
    workers = _transport(pool, transports_of(pool).workers)
    trust = CredentialSettings(secrets_dir=_SECRETS_DIR, tls_dir=workers.tls_dir, tls_name=workers.tls_name)
    return settings.model_copy(update={"trust": trust})  # type: ignore[return-value]


def gateway_transports(pool: InferencePool) -> tuple[TransportSettings, ...]:
    """Empty if gateways need only the workers' transport, which `with_credentials` gives them."""
    transports = transports_of(pool).gateways
    return tuple(_transport(pool, it) for it in transports) if len(transports) > 1 else ()


def mount_worker_credentials(pool: InferencePool, pod: Object) -> None:
    _mount_secrets(pool, pod)
    _mount_certificate(pool, pod, transports_of(pool).workers)


def mount_gateway_credentials(pool: InferencePool, pod: Object) -> None:
    _mount_secrets(pool, pod)
    for transport in transports_of(pool).gateways:
        _mount_certificate(pool, pod, transport)


def grpc_probes(pool: InferencePool) -> Object:
    """The kubelet's probes cannot use TLS, so with TLS they go to a separate port."""
    port = HEALTH_PORT if tls_dir(pool) else GRPC_PORT
    return pods.probes(
        alive={"grpc": {"port": port, "service": LIVENESS_SERVICE}}, ready={"grpc": {"port": port}}
    )


def _transport(pool: InferencePool, name: str) -> TransportSettings:
    if name == PLAINTEXT:
        return TransportSettings(name=name)
    return TransportSettings(name=name, tls_dir=_mount_for(pool, name).folder, tls_name=tls_name(pool))


def _mount_for(pool: InferencePool, transport: str) -> _CertificateMount:
    return _ISSUED if transport == issued_transport(pool) else _OWN


def _mount_secrets(pool: InferencePool, pod: Object) -> None:
    members = names.members_secret_name(pool.metadata.name)
    pods.mount(pod, _MEMBERS, _SECRETS_DIR, {"secret": {"secretName": members}})


def _mount_certificate(pool: InferencePool, pod: Object, transport: str) -> None:
    if secret := secret_of(transport):
        source: Object = {"secretName": secret}
        if transport == issued_transport(
            pool
        ):  # That Secret also holds the next key, which no pod needs yet.
            source["items"] = [{"key": entry, "path": entry} for entry in TLS_FILES]
        pods.mount(pod, *_mount_for(pool, transport), {"secret": source})
