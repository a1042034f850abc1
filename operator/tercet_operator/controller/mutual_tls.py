"""Manages how a pool's pods authenticate to each other: its secret, its certificate, and its transport."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tercet_core.resources.base import GROUP
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.status import TransportStatus
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.controller.pool_secrets import PoolSecrets, managed_secrets
from tercet_operator.kube import names
from tercet_operator.kube.kinds import DEPLOYMENT, POD, SECRET
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.transports import (
    PLAINTEXT,
    GatewaySupport,
    issued_transport,
    next_transports,
    secret_of,
    wanted_transport,
)
from tercet_operator.render.workloads import needs_tls_proxy
from tercet_operator.status.gateways import mounted_transports
from tercet_operator.status.ready import ReadyCondition, Reason

_CERTIFICATE_ANNOTATION = f"{GROUP}/certificate-renewed"


@dataclass(frozen=True)
class MutualTlsManager:
    """Keeps one pool's member Secrets in place, and chooses the next step in a change of transport."""

    scope: PoolScope
    owned: OwnedObjects
    secrets: PoolSecrets
    gateways: GatewayMonitor
    operator_image: str

    async def ensure_secrets(self, pool: InferencePool) -> None:
        self.secrets.check_not_inherited(pool)
        await self.secrets.ensure_members(pool)
        secret = names.certificate_secret_name(pool.metadata.name)
        if secret in managed_secrets(pool) and await self.secrets.ensure_certificate(pool):
            # If the Secret was lost, pods accept each other only once they all have the new one.
            pods = [it for it in self.scope.all(POD) if secret in it.mounted_secrets.values()]
            await self.owned.refresh_mounts(pods, _CERTIFICATE_ANNOTATION, datetime.now(UTC).isoformat())

    async def certificate_fault(
        self, pool: InferencePool, transport: str | None = None
    ) -> ReadyCondition | None:
        """What is wrong with the user's certificate for a transport, by default the wanted one."""
        transport = transport or wanted_transport(pool)
        if transport == issued_transport(pool) or not (secret := secret_of(transport)):
            return None
        about = f"the {self.scope.ref_to(SECRET, secret)}"
        if not (fault := await self.secrets.certificate_fault(pool, secret)):
            return ReadyCondition(Reason.MISSING_SECRET, f"mutualTls needs {about}, which does not exist")
        if not fault.value:
            return None
        return ReadyCondition(Reason.INVALID_CERTIFICATE, f"mutualTls: {about}: {fault.value}")

    async def next_transports(self, pool: InferencePool, support: GatewaySupport) -> TransportStatus:
        current, running, wanted = (
            self._template_transport(pool),
            self.running_transports(),
            wanted_transport(pool),
        )
        # A new certificate needs new gateways, which could not start with an old one that is gone or invalid.
        for transport in {*running, current or wanted} - {wanted} if wanted != PLAINTEXT else ():
            if await self.certificate_fault(pool, transport):
                running.discard(transport)
                current = None if current == transport else current
        # A gateway that reports has a current image, whatever the pool's pod version says.
        staged = pod_features(pool).multiple_transports or any(it.report for it in self.gateways.pods)
        return next_transports(pool, current, running, support, staged=staged)

    def running_transports(self) -> set[str]:
        """The transports of the worker pods that may still be running."""
        workers = (name for name in names.ALL_ROLES if name != "gateway")
        return {mounted_transports(pod)[0] for pod in self.scope.running_pods(*workers)}

    def _template_transport(self, pool: InferencePool) -> str | None:
        """The transport of the workers' pod template. None lets a new pool start with the wanted one."""
        if decode := self.scope.get(DEPLOYMENT, names.child_name(pool.metadata.name, "decode")):
            return mounted_transports(decode)[0]
        # An earlier release's image lacks the TLS proxy, so the pool waits for a gateway's report.
        unproven = needs_tls_proxy(pool) and pool.spec.image not in (None, self.operator_image)
        return PLAINTEXT if unproven else None
