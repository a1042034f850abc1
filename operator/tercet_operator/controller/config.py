"""What the operator is told by its environment, which the chart sets, and how long it waits for things."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from tercet_core.errors import TercetError
from tercet_core.settings.process import METRICS_PORT
from tercet_operator.render import Pulling


@dataclass(frozen=True)
class OperatorConfig:
    image: str
    """For new pools that name no other."""
    pulling: Pulling = field(default_factory=Pulling)
    namespaces: tuple[str, ...] = ()
    """Empty: all of them."""

    host: str = "0.0.0.0"
    health_port: int = 8080
    metrics_port: int = METRICS_PORT

    request_seconds: float = 15.0
    retry_seconds: float = 2.0
    """The pause before a failed listing or watch is tried again."""
    watch_seconds: int = 30
    """How long the API server is asked to keep one watch open. One that stays silent for longer is dead."""
    resync_seconds: float = 60.0
    settle_seconds: float = 3.0
    """For how long a pool must look able to serve before it is called ready."""
    look_again_seconds: float = 5.0
    """The pause between looks for what no watch shows: a missing Secret or claim, or why a Job has no pod."""
    check_seconds: float = 10.0
    """The pause between looks at a ready pool's gateways and at its users' Secrets, which no watch shows."""
    doubt_seconds: float = 1.0
    """The same while a change of transport waits for the gateways, or they may have a fault."""
    patience_seconds: float = 10.0
    """For how long gateways may be silent, or unable to use workers, before that counts."""
    stale_keys_seconds: float = 60.0
    """For how long withdrawn keys may work, while no gateway that has them is replaced."""
    stuck_seconds: float = 180.0
    """A reconcile that takes longer than this fails the liveness probe."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        if not environment.get("TERCET_IMAGE"):
            raise TercetError("TERCET_IMAGE is not set; it names the image for the pods of pools")
        return cls(
            image=environment["TERCET_IMAGE"],
            pulling=Pulling(
                policy=environment.get("TERCET_IMAGE_PULL_POLICY") or None,
                secrets=_split(environment.get("TERCET_IMAGE_PULL_SECRETS", "")),
            ),
            namespaces=_split(environment.get("TERCET_NAMESPACES", "")),
        )


def _split(names: str) -> tuple[str, ...]:
    return tuple(names.replace(",", " ").split())
