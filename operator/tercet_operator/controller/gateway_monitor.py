"""Polls a pool's gateways, and times their faults so that a brief one is not acted on."""

import asyncio
import math
import time
from collections.abc import Mapping

import aiohttp

from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.kube.kinds import DEPLOYMENT
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.transports import GatewaySupport, wanted_transport
from tercet_operator.status import gateways
from tercet_operator.status.conditions import GATEWAYS_SILENT
from tercet_operator.status.pod_reports import poll_gateway
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts

_FRESH_SECONDS = 0.5
"""How long reports are reused. A burst of events reconciles a pool many times."""


class GatewayMonitor:
    """The latest reports of one pool's gateways, and the time at which each of their faults began."""

    def __init__(self, scope: PoolScope, session: aiohttp.ClientSession, config: OperatorConfig) -> None:
        self._scope = scope
        self._session = session
        self._config = config
        self._fault_since: dict[str, float] = {}
        self._stale_pods = 0
        self._polled_at = -math.inf
        self.pods: list[gateways.GatewayPod] = []
        """As `poll` last found them."""

    async def poll(self) -> None:
        pods = sorted(self._scope.running_pods("gateway"), key=lambda pod: pod.ref.name)
        if pods != [it.pod for it in self.pods] or time.monotonic() - self._polled_at > _FRESH_SECONDS:
            pool = self._scope.ref.name
            reports = await asyncio.gather(*(poll_gateway(self._session, pool, pod) for pod in pods))
            self.pods, self._polled_at = list(map(gateways.GatewayPod, pods, reports)), time.monotonic()

    @property
    def started(self) -> bool:
        """Whether the pool has gateway pods, or a Deployment that is creating them."""
        deployment = self._scope.child(DEPLOYMENT, "gateway")
        return bool(self.pods or (deployment and not deployment.body["spec"]["paused"]))

    @property
    def in_grace_period(self) -> bool:
        """Whether a fault has begun that may be acted on soon."""
        longest = max(self._config.grace_seconds, self._config.stale_keys_seconds)
        return any(time.monotonic() - since <= longest for since in self._fault_since.values())

    def transport_support(self, pool: InferencePool) -> GatewaySupport:
        """Silent gateways count as `PENDING` for a grace period, unless the status records the silence."""
        listed = pool.status.transports.gateways if pool.status.transports else []
        support = gateways.transport_support(wanted_transport(pool), self.pods, listed=listed)
        recorded = any(it.reason == GATEWAYS_SILENT for it in pool.status.conditions)
        silent = support is GatewaySupport.UNKNOWN
        lasted = self._has_lasted("silence", silent, 0 if recorded else self._config.grace_seconds)
        return GatewaySupport.PENDING if silent and not lasted else support

    def check_connections(
        self, ready: ReadyCondition, counts: Mapping[str, ReplicaCounts], *, was_ready: bool
    ) -> ReadyCondition:
        """Downgrades a condition that is ready by its pods if the gateways cannot use those pods."""
        fault = gateways.connection_fault(self.pods, counts) if ready.ready else None
        lasted = self._has_lasted("connection", fault is not None, self._config.grace_seconds)
        if fault is None or (was_ready and not lasted):
            return ready
        if not lasted:
            return ReadyCondition(Reason.PODS_NOT_READY, "waiting for the gateways to connect to the workers")
        cause = Reason.WORKERS_UNUSABLE
        if fault.fatal:
            return ReadyCondition(cause, fault.message)
        return ReadyCondition(Reason.DEGRADED, f"{cause}: {fault.message}", cause)

    def has_overdue_keys(self, auth: DesiredAuth) -> bool:
        """Whether gateways have mounted withdrawn keys for too long, with none of them being replaced."""
        stale = gateways.count_with_other_keys(self.pods, auth.secret, *auth.subsets) if auth.secret else 0
        if stale < self._stale_pods:
            self._fault_since.pop("keys", None)
        self._stale_pods = stale
        return self._has_lasted("keys", stale > 0, self._config.stale_keys_seconds)

    def _has_lasted(self, fault: str, present: bool, seconds: float) -> bool:
        if not present:
            self._fault_since.pop(fault, None)
        return present and time.monotonic() - self._fault_since.setdefault(fault, time.monotonic()) >= seconds
