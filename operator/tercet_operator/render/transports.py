"""The steps by which a pool changes its transport: plaintext, or mutual TLS with some certificate.

A worker accepts one transport, and a gateway can use several. So the gateways get the new one first. Workers
change once every gateway can use both, and the gateways lose the old one when its last worker is gone.
"""

from collections.abc import Collection
from enum import Enum, auto

from tercet_core.resources.pool import InferencePool
from tercet_core.resources.status import TransportStatus
from tercet_operator.kube import names
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.workloads import needs_tls_proxy

PLAINTEXT = "plaintext"
_SECRET = "secret/"


class GatewaySupport(Enum):
    """Whether a pool's gateways could reach workers that had the wanted transport."""

    CONFIRMED = auto()
    """Every gateway reports that it can."""
    PENDING = auto()
    """Some have yet to be replaced, or to read their settings."""
    ABSENT = auto()
    """None is serving."""
    UNKNOWN = auto()
    """They do not report: their image is older, or the operator cannot reach them."""


def over_tls(secret: str) -> str:
    return _SECRET + secret


def secret_of(transport: str) -> str | None:
    return None if transport == PLAINTEXT else transport.removeprefix(_SECRET)


def issued_transport(pool: InferencePool) -> str:
    """Mutual TLS with the operator's certificate."""
    return over_tls(names.certificate_secret_name(pool.metadata.name))


def wanted_transport(pool: InferencePool) -> str:
    tls = pool.spec.mutual_tls
    supported = pod_features(pool).default_tls or (tls.secret_name and not needs_tls_proxy(pool))
    if not (tls.enabled and supported):
        return PLAINTEXT
    return over_tls(tls.secret_name) if tls.secret_name else issued_transport(pool)


def transports_of(pool: InferencePool) -> TransportStatus:
    """The transports to render: the step that the status records, or else the final state."""
    return pool.status.transports or _only(wanted_transport(pool))


def next_transports(
    pool: InferencePool,
    current: str | None,
    running: Collection[str],
    support: GatewaySupport,
    *,
    staged: bool,
) -> TransportStatus:
    """The next step. `current` is the transport of the workers' template, and `running` those of their pods.

    Without `staged`, the gateways can use only one transport, so all pods change at once.
    """
    workers = wanted = wanted_transport(pool)
    if not staged:
        return _only(wanted)
    if current is not None and not _same_mount(pool, current, wanted):
        # Only a gateway's report shows that the pool's image can begin to use TLS.
        unproven = current == PLAINTEXT and support is not GatewaySupport.CONFIRMED
        workers = current if support is GatewaySupport.PENDING or unproven else wanted
    gateways: list[str] = []
    for transport in (wanted, workers, *sorted(running)):
        if not any(_same_mount(pool, transport, other) for other in gateways):
            gateways.append(transport)
    # Plaintext is tried last, so that the pool's secret is not sent in the clear to a worker with TLS.
    return TransportStatus(workers=workers, gateways=sorted(gateways, key=lambda it: (it == PLAINTEXT, it)))


def is_changing(pool: InferencePool, support: GatewaySupport) -> bool:
    """Whether a change is in progress. One that has stalled because the gateways do not report is not."""
    transports = transports_of(pool)
    stalled = support is GatewaySupport.UNKNOWN and transports.workers != wanted_transport(pool)
    return len(transports.gateways) > 1 and not stalled


def _same_mount(pool: InferencePool, one: str, other: str) -> bool:
    """Whether both transports use one mount, so that a gateway needs only one of them.

    That holds for any two Secrets of the user's, which must therefore trust each other's authority.
    """
    return one == other or {one, other}.isdisjoint((PLAINTEXT, issued_transport(pool)))


def _only(transport: str) -> TransportStatus:
    return TransportStatus(workers=transport, gateways=[transport])
