"""The operator's configuration: the environment variables that the chart sets, and its timeouts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from tercet_core.errors import TercetError
from tercet_core.settings.process import METRICS_PORT
from tercet_operator.kube.lease import LeaseConfig
from tercet_operator.render.workloads import ImagePullConfig


@dataclass(frozen=True)
class OperatorConfig:
    """The settings of the operator's process."""

    image: str
    """The image of a new pool that names none."""
    image_pull: ImagePullConfig = field(default_factory=ImagePullConfig)
    namespaces: tuple[str, ...] = ()
    """The namespaces to watch. Empty: all of them."""
    lease: LeaseConfig | None = None
    """None: this is the only operator, as when it runs outside the chart."""

    host: str = "0.0.0.0"
    health_port: int = 8080
    metrics_port: int = METRICS_PORT

    request_seconds: float = 15.0
    retry_seconds: float = 2.0
    """The pause before a failed listing or watch is tried again."""
    watch_seconds: int = 30
    """How long the API server is asked to keep one watch open. One that stays silent for longer is dead."""
    resync_seconds: float = 60.0
    min_ready_seconds: float = 3.0
    """How long a pool must look able to serve before it is reported as ready."""
    poll_seconds: float = 10.0
    """How often a pool is requeued to check its gateways and its users' Secrets, which are not watched."""
    missing_poll_seconds: float = 5.0
    """The same while a Secret or a claim is missing, or a Job has no pod."""
    fast_poll_seconds: float = 1.0
    """The same during a change of transport, or while a gateway's fault is within its grace period."""
    grace_seconds: float = 10.0
    """How long gateways may be silent, or unable to use workers, before that is a fault."""
    stale_keys_seconds: float = 60.0
    """How long withdrawn keys may work while the replacement of gateways makes no progress."""
    stuck_seconds: float = 180.0
    """A reconcile that takes longer than this fails the liveness probe."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        if not environment.get("TERCET_IMAGE"):
            raise TercetError("TERCET_IMAGE is not set; it names the image for the pods of pools")
        return cls(
            image=environment["TERCET_IMAGE"],
            image_pull=ImagePullConfig(
                policy=environment.get("TERCET_IMAGE_PULL_POLICY") or None,
                secrets=_split(environment.get("TERCET_IMAGE_PULL_SECRETS", "")),
            ),
            namespaces=_split(environment.get("TERCET_NAMESPACES", "")),
            lease=_lease(environment),
        )


def _lease(environment: Mapping[str, str]) -> LeaseConfig | None:
    if not (lease := environment.get("TERCET_LEASE")):
        return None
    namespace, _, name = lease.partition("/")
    if not (namespace and name):
        raise TercetError(f"TERCET_LEASE is {lease!r}; write it like NAMESPACE/NAME")
    if not environment.get("TERCET_POD_NAME"):
        raise TercetError("TERCET_POD_NAME is not set; it names this operator in the Lease")
    return LeaseConfig(namespace, name, environment["TERCET_POD_NAME"])


def _split(names: str) -> tuple[str, ...]:
    return tuple(names.replace(",", " ").split())
