"""Interprets a pool's gateway pods and their reports: transports, keys, connections to workers. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tercet_core.settings.reports import GatewayReport
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import is_pod_ready
from tercet_operator.render.credentials import TLS_VOLUMES
from tercet_operator.render.gateway import KEYS_VOLUME
from tercet_operator.render.transports import PLAINTEXT, GatewaySupport, over_tls
from tercet_operator.status.ready import ReplicaCounts


class GatewayPod(NamedTuple):
    """A gateway's pod, and its report if it gave one."""

    pod: CachedObject
    report: GatewayReport | None

    @property
    def serving(self) -> bool:
        return not self.pod.is_deleting and is_pod_ready(self.pod.body)


class ConnectionFault(NamedTuple):
    """Something that keeps gateways from using workers whose pods are ready."""

    message: str
    fatal: bool
    """No gateway can serve a request, or none for some model."""


def mounted_transports(obj: CachedObject) -> list[str]:
    """The transports whose certificates a pod or a Deployment mounts. A worker has exactly one."""
    secrets = [secret for volume, secret in obj.mounted_secrets.items() if volume in TLS_VOLUMES]
    return [over_tls(secret) for secret in secrets] or [PLAINTEXT]


def transport_support(
    transport: str, gateways: Sequence[GatewayPod], *, listed: Collection[str]
) -> GatewaySupport:
    """Whether the gateways can use a transport. `listed` has those in their latest settings, read or not.

    A gateway that is stopping counts too, because it still takes requests on its open connections.
    """
    if not any(it.serving for it in gateways):
        return GatewaySupport.ABSENT
    unmounted = (transport not in (PLAINTEXT, *mounted_transports(it.pod)) for it in gateways)
    if transport not in listed or any(unmounted):
        return GatewaySupport.PENDING
    if not any(it.report for it in gateways):
        return GatewaySupport.UNKNOWN
    busy = [it.report for it in gateways if it.serving or it.pod.is_deleting]
    confirmed = all(report and transport in report.transports for report in busy)
    return GatewaySupport.CONFIRMED if confirmed else GatewaySupport.PENDING


def count_with_other_keys(gateways: Sequence[GatewayPod], *secrets: str) -> int:
    """How many serving gateways have mounted none of these Secrets as their API keys."""
    return sum(it.serving and it.pod.mounted_secrets.get(KEYS_VOLUME) not in secrets for it in gateways)


def connection_fault(
    gateways: Sequence[GatewayPod], roles: Mapping[str, ReplicaCounts]
) -> ConnectionFault | None:
    """The gateways' worst fault. Losing prefill or tools is not fatal. A gateway with no report has none."""
    faults = [it.report and _fault_of(it.report, roles) for it in gateways if it.serving]
    found = sorted((fault for fault in faults if fault), key=lambda it: (not it.fatal, it.message))
    if not found:
        return None
    return ConnectionFault(found[0].message, all(fault and fault.fatal for fault in faults))


def _fault_of(report: GatewayReport, roles: Mapping[str, ReplicaCounts]) -> ConnectionFault | None:
    faults = [
        ConnectionFault(f"the model {model} cannot be served: {why}", True)
        for model, why in sorted(report.unserved.items())
    ]
    for role, pods in roles.items():
        if (workers := report.workers.get(role)) and pods.ready and not workers.connected:
            why = workers.error or ("it is connecting" if workers.listed else "it has found none")
            faults.append(ConnectionFault(f"a gateway can use no {role} worker: {why}", role == "decode"))
    return max(faults, key=lambda it: it.fatal, default=None)
