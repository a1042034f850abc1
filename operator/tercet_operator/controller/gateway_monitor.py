"""A pool's running gateways: asking them how they are, and keeping their keys current."""

import asyncio
import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime

import aiohttp

from tercet_core.resources.base import GROUP
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeClient
from tercet_operator.kube.kinds import CONFIG_MAP, DEPLOYMENT, POD, Kind, ObjectRef
from tercet_operator.kube.names import Role
from tercet_operator.render import Object
from tercet_operator.render.auth import DesiredAuth, deployment_with_keys, settings_with_auth
from tercet_operator.render.gateway import KEYS_VOLUME
from tercet_operator.render.transports import GatewaySupport, wanted_transport
from tercet_operator.status.conditions import GATEWAYS_SILENT
from tercet_operator.status.gateways import (
    GatewayPod,
    connection_fault,
    count_with_other_keys,
    may_be_running,
    transport_support,
)
from tercet_operator.status.pod_reports import poll_gateway
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts

SETTINGS_ANNOTATION = f"{GROUP}/settings-version"
_FRESH_SECONDS = 0.5
"""A burst of events reconciles a pool many times, and need not ask its gateways as often."""


class GatewayMonitor:
    """One pool's gateways. It remembers how long each doubt about them has lasted."""

    def __init__(
        self,
        api: KubeClient,
        cache: InformerCache,
        session: aiohttp.ClientSession,
        children: OwnedObjects,
        config: OperatorConfig,
        pool: ObjectRef,
    ) -> None:
        self._api = api
        self._cache = cache
        self._session = session
        self._children = children
        self._config = config
        self._pool = pool
        self._name = names.child_name(pool.name, "gateway")
        self._since: dict[str, float] = {}
        self._stale = 0
        self._polled_at = -math.inf
        self.pods: list[GatewayPod] = []
        """As `poll` last found them."""

    async def poll(self) -> None:
        now = datetime.now(UTC)
        ours = (pod for pod in self._cache.of_pool(self._pool, POD) if pod.deployment_name == self._name)
        pods = sorted((pod for pod in ours if may_be_running(pod, now)), key=lambda pod: pod.ref.name)
        if pods != [it.pod for it in self.pods] or time.monotonic() - self._polled_at > _FRESH_SECONDS:
            reports = await asyncio.gather(*(poll_gateway(self._session, self._pool.name, it) for it in pods))
            self.pods, self._polled_at = list(map(GatewayPod, pods, reports)), time.monotonic()

    @property
    def any_reports(self) -> bool:
        """True shows that some have a current image."""
        return any(it.report for it in self.pods)

    @property
    def started(self) -> bool:
        """Whether there are gateways, or a Deployment that makes them, for a held pool to keep."""
        deployment = self._existing(DEPLOYMENT)
        return bool(self.pods or (deployment and not deployment.body["spec"]["paused"]))

    @property
    def in_doubt(self) -> bool:
        """Whether something will count as a fault if it lasts a little longer."""
        longest = max(self._config.patience_seconds, self._config.stale_keys_seconds)
        return any(time.monotonic() - since <= longest for since in self._since.values())

    def support(self, pool: InferencePool) -> GatewaySupport:
        """Silence counts once it has lasted, or if the status has recorded that it did."""
        listed = pool.status.transports.gateways if pool.status.transports else []
        found = transport_support(wanted_transport(pool), self.pods, listed=listed)
        recorded = any(it.reason == GATEWAYS_SILENT for it in pool.status.conditions)
        patience = 0 if recorded else self._config.patience_seconds
        silent = self._lasted("silence", found is GatewaySupport.UNKNOWN, patience)
        return GatewaySupport.PENDING if found is GatewaySupport.UNKNOWN and not silent else found

    def confirm(
        self, verdict: ReadyCondition, roles: Mapping[Role, ReplicaCounts], *, was_ready: bool
    ) -> ReadyCondition:
        """The verdict on the pods, corrected by whether gateways can use them."""
        fault = connection_fault(self.pods, roles) if verdict.ready else None
        lasted = self._lasted("connection", fault is not None, self._config.patience_seconds)
        if fault is None or (was_ready and not lasted):
            return verdict
        if not lasted:
            return ReadyCondition(Reason.PODS_NOT_READY, "waiting for the gateways to connect to the workers")
        if fault.fatal:
            return ReadyCondition(Reason.WORKERS_UNUSABLE, fault.message)
        return ReadyCondition(
            Reason.DEGRADED, f"{Reason.WORKERS_UNUSABLE}: {fault.message}", Reason.WORKERS_UNUSABLE
        )

    async def apply_settings(self, rendered: Object, wanted: DesiredAuth) -> CachedObject:
        seen = await self._children.apply(self._with_auth(rendered, wanted))
        await self._refresh_mounts(seen, wanted)
        return seen

    async def apply_auth(self, wanted: DesiredAuth) -> CachedObject | None:
        """Changes only who may send requests in the ConfigMap. None if the pool has none."""
        if not (seen := self._existing(CONFIG_MAP)):
            return None
        if (changed := self._with_auth(seen.body, wanted))["data"] != seen.body.get("data", {}):
            seen = await self._children.apply(changed)
        await self._refresh_mounts(seen, wanted)
        return seen

    async def apply_keys(
        self, wanted: DesiredAuth, replicas: int | None, *, optional: bool
    ) -> CachedObject | None:
        """Changes only the keys and the count in the Deployment. None if the pool has none."""
        if not (seen := self._existing(DEPLOYMENT)):
            return None
        has_keys = wanted.secret in (None, seen.mounted_secrets.get(KEYS_VOLUME))
        if has_keys and replicas in (None, seen.body["spec"]["replicas"]):
            return seen
        if not (live := await self._api.get(seen.ref)):
            return None
        secret = None if has_keys else wanted.secret
        return await self._children.apply(deployment_with_keys(live, secret, replicas, optional=optional))

    def _with_auth(self, config_map: Object, wanted: DesiredAuth) -> Object:
        """A pod may keep the keys of a Secret that was deleted or replaced, so its settings refuse them."""
        stale = count_with_other_keys(self.pods, wanted.secret, *wanted.subsets) if wanted.secret else 0
        if stale < self._stale:  # Their replacement is making progress.
            self._since.pop("keys", None)
        self._stale = stale
        overdue = self._lasted("keys", stale > 0, self._config.stale_keys_seconds)
        return settings_with_auth(config_map, wanted.auth, refuse_all=overdue or wanted.is_missing)

    async def _refresh_mounts(self, settings: CachedObject, wanted: DesiredAuth) -> None:
        version = f"{settings.metadata['resourceVersion']}.{wanted.version}"
        pods = (self._cache.get(it.pod.ref) for it in self.pods)
        await self._children.refresh_mounts(filter(None, pods), SETTINGS_ANNOTATION, version)

    def _existing(self, kind: Kind) -> CachedObject | None:
        seen = self._cache.get(ObjectRef(kind, self._pool.namespace, self._name))
        return seen if seen and self._children.owns(seen) else None

    def _lasted(self, doubt: str, holds: bool, seconds: float) -> bool:
        if not holds:
            self._since.pop(doubt, None)
        return holds and time.monotonic() - self._since.setdefault(doubt, time.monotonic()) >= seconds
