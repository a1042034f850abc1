"""One pool's API keys and certificates: what they allow now, and the next step in a change of transport."""

from datetime import UTC, datetime

from tercet_core.resources.base import GROUP
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.status import TransportStatus
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.controller.pool_secrets import PoolSecrets, managed_secrets
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.kinds import DEPLOYMENT, POD, SECRET, ObjectRef
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.gateway import KEYS_VOLUME
from tercet_operator.render.transports import (
    PLAINTEXT,
    GatewaySupport,
    issued_transport,
    next_transports,
    secret_of,
    wanted_transport,
)
from tercet_operator.status.gateways import may_be_running, mounted_transports
from tercet_operator.status.ready import ReadyCondition, Reason

_CERTIFICATE_ANNOTATION = f"{GROUP}/certificate-renewed"


class MutualTlsManager:
    """Joins one pool's Secrets with the pods that mount them."""

    def __init__(
        self, cache: InformerCache, secrets: PoolSecrets, children: OwnedObjects, pool: ObjectRef
    ) -> None:
        self._cache = cache
        self._secrets = secrets
        self._children = children
        self._pool = pool

    async def auth(self, pool: CachedObject) -> DesiredAuth:
        """With its keys. The pool's own Secret is made first, if it uses that."""
        wanted = DesiredAuth.of(pool.body)
        await self._secrets.disown_keys()
        if wanted.auth.mode == "apiKey" and not wanted.auth.secret_name:
            await self._secrets.ensure_keys()
        found = await self._secrets.keys(wanted.secret) if wanted.secret else None
        if not found:
            return wanted
        mounted = {pod.mounted_secrets.get(KEYS_VOLUME) for pod in self._cache.of_pool(self._pool, POD)}
        others = {name: await self._secrets.keys(name) for name in mounted if name and name != wanted.secret}
        subsets = frozenset(name for name, it in others.items() if it and found.value.includes(it.value))
        return wanted._replace(keys=found.value, version=found.version, subsets=subsets)

    async def fault(self, pool: InferencePool, auth: DesiredAuth) -> ReadyCondition | None:
        """What would keep new pods from serving. Running pods depend on it too, and do not show it."""
        if auth.secret and auth.is_missing:
            secret = ObjectRef(SECRET, self._pool.namespace, auth.secret)
            return ReadyCondition(Reason.MISSING_SECRET, f"gateway needs the {secret}, which does not exist")
        return await self._certificate_fault(pool, wanted_transport(pool))

    async def ensure_membership(self, pool: InferencePool) -> None:
        self._secrets.require_none_of_a_predecessor(pool)
        await self._secrets.ensure_members(pool)
        secret = names.certificate_secret_name(self._pool.name)
        if secret in managed_secrets(pool) and await self._secrets.ensure_certificate(pool):
            # If the Secret was lost, pods accept each other only once they all have the new one.
            pods = [
                it for it in self._cache.of_pool(self._pool, POD) if secret in it.mounted_secrets.values()
            ]
            await self._children.refresh_mounts(pods, _CERTIFICATE_ANNOTATION, datetime.now(UTC).isoformat())

    async def _certificate_fault(self, pool: InferencePool, transport: str) -> ReadyCondition | None:
        """Only a user's certificate can have one."""
        if transport == issued_transport(pool) or not (secret := secret_of(transport)):
            return None
        about = f"the Secret {self._pool.namespace}/{secret}"
        if not (fault := await self._secrets.certificate_fault(pool, secret)):
            return ReadyCondition(Reason.MISSING_SECRET, f"mutualTls needs {about}, which does not exist")
        return (
            ReadyCondition(Reason.INVALID_CERTIFICATE, f"mutualTls: {about}: {fault.value}")
            if fault.value
            else None
        )

    async def next_transports(
        self, pool: InferencePool, support: GatewaySupport, *, staged: bool, unproven: bool
    ) -> TransportStatus:
        """With `unproven`, even the pool's first workers get TLS only once a gateway has reported."""
        name = names.child_name(self._pool.name, "decode")
        decode = self._cache.get(ObjectRef(DEPLOYMENT, self._pool.namespace, name))
        current = mounted_transports(decode)[0] if decode else PLAINTEXT if unproven else None
        running, wanted = self.running_transports(), wanted_transport(pool)
        # Another certificate takes new gateways, which could not use an outgoing one that is gone or invalid.
        for transport in {*running, current or wanted} - {wanted} if wanted != PLAINTEXT else ():
            if await self._certificate_fault(pool, transport):
                running.discard(transport)
                current = None if current == transport else current
        return next_transports(pool, current, running, support, staged=staged)

    def running_transports(self) -> set[str]:
        return {mounted_transports(pod)[0] for pod in self._worker_pods()}

    def _worker_pods(self) -> list[CachedObject]:
        workers = {names.child_name(self._pool.name, role) for role in names.ALL_ROLES if role != "gateway"}
        pods, now = self._cache.of_pool(self._pool, POD), datetime.now(UTC)
        return [pod for pod in pods if pod.deployment_name in workers and may_be_running(pod, now)]
