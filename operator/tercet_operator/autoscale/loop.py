"""A task for each autoscaled pool, apart from reconcile: poll, decide, scale, and say why.

It reads the controller's cache, so a pool whose size and reason stay the same costs the API server nothing.
"""

import asyncio
import logging
import time
from functools import partial

import aiohttp

from tercet_core.resources.pool import PoolSpec
from tercet_core.resources.scaling import SCALABLE_ROLES, AutoscaleSpec, ScalableRole
from tercet_core.resources.scaling import ScalingReason as Reason
from tercet_core.settings.load_report import POLL_SECONDS, WINDOW_SECONDS
from tercet_operator.autoscale.policy import ScaleTarget, ScalingDecision, ScalingState, decide
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeApiError, KubeClient
from tercet_operator.kube.kinds import DEPLOYMENT, POD, ObjectRef
from tercet_operator.render import Object
from tercet_operator.status.events import post_event
from tercet_operator.status.pod_reports import gateway_urls, new_session, poll_load, poll_tools, tool_urls
from tercet_operator.status.poller import PoolPoller, run_pollers

log = logging.getLogger(__name__)

FIELD_MANAGER = "tercet-autoscaler"
REPORT_SECONDS = WINDOW_SECONDS + 5
"""How long a reason that changes no size must last to be reported. A new gateway's first window is less."""

_MAX_MESSAGE = 1000
_WARNINGS = (Reason.AT_MAXIMUM, Reason.TPOT_UNREACHABLE, Reason.SIGNALS_MISSING, Reason.SCALE_REFUSED)


async def autoscale(api: KubeClient, cache: InformerCache, synced: asyncio.Event) -> None:
    """Until cancelled."""
    await synced.wait()
    async with new_session() as session:
        await run_pollers(cache, _concerns_us, partial(PoolAutoscaler, api, cache, session), POLL_SECONDS)


class PoolAutoscaler(PoolPoller):
    purpose = "autoscale"

    def __init__(
        self, api: KubeClient, cache: InformerCache, session: aiohttp.ClientSession, pool: CachedObject
    ) -> None:
        super().__init__(cache, pool)
        self._api = api
        self._session = session
        self._memory = ScalingState()
        self._since: dict[ScalableRole, tuple[Reason, float]] = {}
        self._unreported: dict[ScalableRole, ScalingDecision] = {}

    async def turn(self) -> None:
        scaled = self._sizes(current[1]).keys() if (current := self._current()) else set()
        load, tools = await asyncio.gather(
            poll_load(self._session, self._ref.name, self._gateways() if scaled - {"tools"} else []),
            poll_tools(self._session, self._ref.name, self._tool_workers() if "tools" in scaled else []),
        )
        if not (current := self._current()):  # Again, since the poll took time.
            return
        pool, spec = current
        deployments, sizes, now = self._deployments(), self._sizes(spec), time.monotonic()
        decisions, self._memory = decide(sizes, spec.slo, load, self._memory, now, tools)
        for role, decision in decisions.items():
            if decision.replicas != sizes[role].replicas:
                decisions[role] = outcome = await self._carry_out(deployments[role], decision)
                if outcome is decision or _reported(pool).get(role, {}).get("reason") != outcome.reason:
                    self._unreported[role] = outcome
        for role, decision in decisions.items():
            if self._is_news(pool, role, decision, now):
                self._unreported.setdefault(role, decision)
            if role in self._unreported:
                await self._report(pool, role, self._unreported[role])
        for role in SCALABLE_ROLES:
            if role in _reported(pool) and role not in _bounds(spec):
                await self._let_go(role, spec, deployments.get(role))

    def _gateways(self) -> list[str]:
        return gateway_urls(self._ref.name, self._cache.of_pool(self._ref, POD))

    def _tool_workers(self) -> list[str]:
        return tool_urls(self._ref.name, self._cache.of_pool(self._ref, POD))

    def _deployments(self) -> dict[ScalableRole, CachedObject]:
        return {
            role: seen
            for role in SCALABLE_ROLES
            if (seen := self._cache.get(ObjectRef(DEPLOYMENT, self._ref.namespace, self._child(role))))
            and seen.controller.get("uid") == self._uid
        }

    def _child(self, role: ScalableRole) -> str:
        return names.child_name(self._ref.name, role)

    def _sizes(self, spec: PoolSpec) -> dict[ScalableRole, ScaleTarget]:
        return {
            role: ScaleTarget(bounds, seen.body["spec"]["replicas"])
            for role, seen in self._deployments().items()
            if (bounds := _bounds(spec).get(role))
        }

    def _is_news(self, pool: CachedObject, role: ScalableRole, decision: ScalingDecision, now: float) -> bool:
        """`Steady` ends a warning, but does not replace the reason for the last change of size."""
        if role not in self._since or self._since[role][0] != decision.reason:
            self._since[role] = decision.reason, now
        reported = _reported(pool).get(role, {}).get("reason")
        if decision.reason == reported or now - self._since[role][1] < REPORT_SECONDS:
            return False
        return decision.reason != Reason.STEADY or reported in (None, *_WARNINGS)

    async def _carry_out(self, deployment: CachedObject, decision: ScalingDecision) -> ScalingDecision:
        """The decision, or the refusal that takes its place. That must not hold up the other role."""
        try:
            await self._scale(deployment, decision.replicas)
        except KubeApiError as error:
            if not error.refused:
                raise
            message = f"cannot scale to {decision.replicas}: {error}"[:_MAX_MESSAGE]
            return ScalingDecision(deployment.body["spec"]["replicas"], Reason.SCALE_REFUSED, message)
        return decision

    async def _scale(self, deployment: CachedObject, replicas: int) -> None:
        """Fails with a conflict if the decision rests on an old count."""
        metadata = {"resourceVersion": deployment.metadata["resourceVersion"]}
        patch = {"metadata": metadata, "spec": {"replicas": replicas}}
        await self._api.merge_as(FIELD_MANAGER, deployment.ref, "scale", patch)

    async def _let_go(self, role: ScalableRole, spec: PoolSpec, deployment: CachedObject | None) -> None:
        """A role that is no longer autoscaled keeps its size, unless nothing would ever wake it."""
        given = spec.scalable().get(role)
        if deployment and given and given.replicas is None and deployment.body["spec"]["replicas"] == 0:
            await self._scale(deployment, 1)
        self._unreported.pop(role, None)
        await self._set_status({role: None} if _bounds(spec) else None)

    async def _report(self, pool: CachedObject, role: ScalableRole, decision: ScalingDecision) -> None:
        await self._set_status({role: {"reason": decision.reason, "message": decision.message}})
        del self._unreported[role]
        self._since.pop(role, None)  # The cache may take a moment to show the new reason.
        log.info("%s: %s: %s: %s", self._ref, role, decision.reason, decision.message)
        # That a pool has no pod to ask yet is ordinary, and its Ready condition says so.
        asked = self._tool_workers() if role == "tools" else self._gateways()
        starting = decision.reason == Reason.SIGNALS_MISSING and not asked
        if decision.reason != Reason.STEADY and not starting:
            message, warning = f"{role}: {decision.message}", decision.reason in _WARNINGS
            await post_event(self._api, pool, decision.reason, message, warning=warning, source=FIELD_MANAGER)

    async def _set_status(self, autoscaling: Object | None) -> None:
        patch = {"metadata": {"uid": self._uid}, "status": {"autoscaling": autoscaling}}
        await self._api.merge_as(FIELD_MANAGER, self._ref, "status", patch)


def _bounds(spec: PoolSpec) -> dict[ScalableRole, AutoscaleSpec]:
    return {role: it.autoscale for role, it in spec.scalable().items() if it.autoscale}


def _reported(pool: CachedObject) -> Object:
    reported: Object = pool.body.get("status", {}).get("autoscaling", {})
    return reported


def _concerns_us(pool: CachedObject) -> bool:
    autoscaled = any(pool.body.get("spec", {}).get(role, {}).get("autoscale") for role in SCALABLE_ROLES)
    return bool(autoscaled or _reported(pool))
