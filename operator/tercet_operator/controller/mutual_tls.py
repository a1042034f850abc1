"""Manages how a pool's pods authenticate to each other: its secret, its certificate, and its transport."""

import logging
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from tercet_core.resources.base import GROUP
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.status import TransportStatus
from tercet_operator.controller.certificates import RENEWAL_PERIOD, certificate_fault, is_intact, renewed
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.owned import NameConflictError, OwnedObjects
from tercet_operator.controller.pool_secrets import SecretReader, decode_data, encode_data, ensure_token
from tercet_operator.kube import names
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.kinds import DEPLOYMENT, POD, POOL, SECRET, STATEFUL_SET, Object, ObjectRef
from tercet_operator.render import transports
from tercet_operator.render.credentials import SECRET_ENTRY, managed_secrets
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.transports import PLAINTEXT, GatewaySupport
from tercet_operator.render.workloads import needs_tls_proxy, owned_object
from tercet_operator.status.gateways import mounted_transports
from tercet_operator.status.ready import ReadyCondition, Reason

log = logging.getLogger(__name__)

CERTIFICATE_TYPE = f"{GROUP}/certificate"
"""The chart's admission policy lets the operator change the data of no other type of Secret."""
RENEW_AT_ANNOTATION = f"{GROUP}/renew-at"
_RENEWED_ANNOTATION = f"{GROUP}/certificate-renewed"


class MutualTlsManager:
    """Keeps one pool's member Secrets in place, and chooses the next step in a change of transport."""

    def __init__(self, owned: OwnedObjects, gateways: GatewayMonitor, config: OperatorConfig) -> None:
        self._scope = scope = owned.scope
        self._owned, self._gateways, self._config = owned, gateways, config
        self._host = host = names.host(scope.ref.name, scope.ref.namespace)
        poll = config.missing_poll_seconds
        self._faults = SecretReader(scope, poll, lambda it: certificate_fault(decode_data(it), host))
        self._renewals = SecretReader(scope, poll, _renewal_time)

    async def ensure_secrets(self, pool: InferencePool) -> None:
        scope, managed = self._scope, managed_secrets(pool)
        for cached in filter(None, (scope.get(SECRET, name) for name in managed)):
            # The Secrets of a deleted pool of this name are about to go, so no pod may start with them.
            if cached.controller.get("kind") == POOL.name and not scope.owns(cached):
                raise KubeApiError(HTTPStatus.CONFLICT, f"{cached.ref} is being deleted")
        members = owned_object(pool, "gateway", "v1", "Secret", names.members_secret_name(scope.ref.name))
        await ensure_token(scope, members["metadata"], SECRET_ENTRY, "tp")
        name = names.certificate_secret_name(scope.ref.name)
        if name in managed and await self._renew_if_due(pool, name):
            # If the Secret was lost, pods accept each other only once they all have the new one.
            pods = [it for it in scope.all(POD) if name in it.mounted_secrets.values()]
            await self._owned.refresh_mounts(pods, _RENEWED_ANNOTATION, datetime.now(UTC).isoformat())

    async def certificate_fault(self, pool: InferencePool, transport: str = "") -> ReadyCondition | None:
        """What is wrong with the user's certificate for a transport, by default the wanted one."""
        transport = transport or transports.wanted_transport(pool)
        if transport == transports.issued_transport(pool) or not (secret := transports.secret_of(transport)):
            return None
        about = f"the {self._scope.ref_to(SECRET, secret)}"
        if not (fault := await self._faults.read(secret)):
            return ReadyCondition(Reason.MISSING_SECRET, f"mutualTls needs {about}, which does not exist")
        message = f"mutualTls: {about}: {fault.value}"
        return ReadyCondition(Reason.INVALID_CERTIFICATE, message) if fault.value else None

    async def next_transports(self, pool: InferencePool, support: GatewaySupport) -> TransportStatus:
        wanted = transports.wanted_transport(pool)
        current, running = self._template_transport(pool), self.running_transports()
        # A new certificate needs new gateways, which could not start with an old one that is gone or invalid.
        for transport in {*running, current or wanted} - {wanted} if wanted != PLAINTEXT else ():
            if await self.certificate_fault(pool, transport):
                running.discard(transport)
                current = None if current == transport else current
        # A gateway that reports has a current image, whatever the pool's pod version says.
        staged = pod_features(pool).multiple_transports or any(it.report for it in self._gateways.pods)
        return transports.next_transports(pool, current, running, support, staged=staged)

    def running_transports(self) -> set[str]:
        """The transports of the worker pods that may still be running, or that a StatefulSet may start."""
        workers = (name for name in names.ALL_ROLES if name != "gateway")
        sources = (*self._scope.running_pods(*workers), *self._scope.all(STATEFUL_SET))
        return {mounted_transports(it)[0] for it in sources}

    def _template_transport(self, pool: InferencePool) -> str | None:
        """The transport of the workers' pod template. None lets a new pool start with the wanted one."""
        # StatefulSets come and go, so only the status has the transport that the next one is to get.
        if self._scope.peers("decode") and pool.status.transports:
            return pool.status.transports.workers
        if replicas := [it for it in self._scope.all(STATEFUL_SET) if names.workload_of(it.body) == "decode"]:
            return mounted_transports(replicas[0])[0]
        if decode := self._scope.get(DEPLOYMENT, names.child_name(pool.metadata.name, "decode")):
            return mounted_transports(decode)[0]
        # An earlier release's image lacks the TLS proxy, so the pool waits for a gateway's report.
        unproven = needs_tls_proxy(pool) and pool.spec.image not in (None, self._config.image)
        return PLAINTEXT if unproven else None

    async def _renew_if_due(self, pool: InferencePool, name: str) -> bool:
        """Issues or renews the operator's certificate. Returns whether it did."""
        client, ref, now = self._scope.client, self._scope.ref_to(SECRET, name), datetime.now(UTC)
        if (due := await self._renewals.read(name)) and now < due.value:
            return False
        if (live := await client.get(ref)) and now < _renewal_time(live):
            return False
        data = encode_data(renewed(decode_data(live or {}), self._host, now))
        annotations = {RENEW_AT_ANNOTATION: f"{now + RENEWAL_PERIOD:%Y-%m-%dT%H:%M:%SZ}"}
        if live:
            metadata = {"resourceVersion": live["metadata"]["resourceVersion"], "annotations": annotations}
            await client.merge(ref, {"metadata": metadata, "data": data})
            log.info("%s: renewed the certificate", self._scope.ref)
        else:
            secret = owned_object(pool, "gateway", "v1", "Secret", name, type=CERTIFICATE_TYPE, data=data)
            secret["metadata"]["annotations"] = annotations
            await client.create(SECRET, secret)
        return True


def _renewal_time(secret: Object) -> datetime:
    """When the certificate is due for renewal: long ago if the Secret is damaged."""
    if secret.get("type") != CERTIFICATE_TYPE:
        advice = "remove it, or give it another name"
        raise NameConflictError(f"{ObjectRef.of(secret)} exists and is not this pool's; {advice}")
    if is_intact(decode_data(secret), datetime.now(UTC)):
        with suppress(KeyError, ValueError):
            due = secret["metadata"]["annotations"][RENEW_AT_ANNOTATION]
            return datetime.fromisoformat(due).astimezone(UTC)
    return datetime.fromtimestamp(0, UTC)
