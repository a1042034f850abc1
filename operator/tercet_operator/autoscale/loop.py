"""The autoscaler: a task for each autoscaled pool that polls its load, decides, scales, and reports why.

It reads the informer cache, so a pool whose size and reason stay the same costs the API server nothing.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from tercet_core.resources.pool import PoolSpec
from tercet_core.resources.scaling import SCALABLE_ROLES, AutoscaleSpec, ScalableRole
from tercet_core.resources.scaling import ScalingReason as Reason
from tercet_core.settings.reports import WINDOW_SECONDS
from tercet_operator.autoscale.policy import ScaleTarget, ScalingDecision, ScalingState, decide
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.kinds import POD, Object
from tercet_operator.status.pod_reports import gateway_urls, poll_load, poll_tools, tool_urls
from tercet_operator.status.poller import PoolPoller
from tercet_operator.status.writer import post_event

log = logging.getLogger(__name__)

FIELD_MANAGER = "tercet-autoscaler"
REPORT_SECONDS = WINDOW_SECONDS + 5
"""How long a reason that changes no size must last to be reported. It outlasts a gateway's first window."""

_MAX_MESSAGE = 1000
_WARNINGS = (Reason.AT_MAXIMUM, Reason.TPOT_UNREACHABLE, Reason.SIGNALS_MISSING, Reason.SCALE_REFUSED)


@dataclass
class PoolAutoscaler(PoolPoller):
    """The poller that scales one pool's roles and writes its `status.autoscaling`."""

    purpose = "autoscale"

    _state: ScalingState = field(default_factory=ScalingState)
    _reason_since: dict[ScalableRole, tuple[Reason, float]] = field(default_factory=dict)
    _unreported: dict[ScalableRole, ScalingDecision] = field(default_factory=dict)

    @staticmethod
    def applies_to(pool: CachedObject) -> bool:
        autoscaled = any(pool.body.get("spec", {}).get(role, {}).get("autoscale") for role in SCALABLE_ROLES)
        return bool(autoscaled or _reported(pool))

    async def poll(self) -> None:
        scaled = self._targets(current[1]).keys() if (current := self._current()) else set()
        name = self._scope.ref.name
        load, tools = await asyncio.gather(
            poll_load(self._session, name, self._gateway_urls() if scaled - {"tools"} else []),
            poll_tools(self._session, name, self._tool_urls() if "tools" in scaled else []),
        )
        if not (current := self._current()):  # Again, since the poll took time.
            return
        pool, spec = current
        sized, targets, now = self._sized(), self._targets(spec), time.monotonic()
        decisions, self._state = decide(targets, spec.slo, load, self._state, now, tools)
        for role, decision in decisions.items():
            if decision.replicas != targets[role].replicas:
                decisions[role] = outcome = await self._try_scale(sized[role], decision)
                if outcome is decision or _reported(pool).get(role, {}).get("reason") != outcome.reason:
                    self._unreported[role] = outcome
        for role, decision in decisions.items():
            if self._should_report(pool, role, decision, now):
                self._unreported.setdefault(role, decision)
            if role in self._unreported:
                await self._report(pool, role, self._unreported[role])
        for role in SCALABLE_ROLES:
            if role in _reported(pool) and role not in _bounds(spec):
                await self._release(role, spec, sized.get(role))

    def _gateway_urls(self) -> list[str]:
        return gateway_urls(self._scope.ref.name, self._scope.all(POD))

    def _tool_urls(self) -> list[str]:
        return tool_urls(self._scope.ref.name, self._scope.all(POD))

    def _sized(self) -> dict[ScalableRole, CachedObject]:
        """The object that has each role's size."""
        return {role: found for role in SCALABLE_ROLES if (found := self._scope.scale_target(role))}

    def _targets(self, spec: PoolSpec) -> dict[ScalableRole, ScaleTarget]:
        return {
            role: ScaleTarget(bounds, sized.replicas or 0)
            for role, sized in self._sized().items()
            if (bounds := _bounds(spec).get(role))
        }

    def _should_report(
        self, pool: CachedObject, role: ScalableRole, decision: ScalingDecision, now: float
    ) -> bool:
        """`Steady` ends a warning, but does not replace the reason for the last change of size."""
        if role not in self._reason_since or self._reason_since[role][0] != decision.reason:
            self._reason_since[role] = decision.reason, now
        reported = _reported(pool).get(role, {}).get("reason")
        if decision.reason == reported or now - self._reason_since[role][1] < REPORT_SECONDS:
            return False
        return decision.reason != Reason.STEADY or reported in (None, *_WARNINGS)

    async def _try_scale(self, sized: CachedObject, decision: ScalingDecision) -> ScalingDecision:
        """Returns the decision, or `ScaleRefused` in its place, so that a refusal stops no other role."""
        try:
            await self._scope.scale(sized, decision.replicas, FIELD_MANAGER)
        except KubeApiError as error:
            if not error.refused:
                raise
            message = f"cannot scale to {decision.replicas}: {error}"[:_MAX_MESSAGE]
            return ScalingDecision(sized.replicas or 0, Reason.SCALE_REFUSED, message)
        return decision

    async def _release(self, role: ScalableRole, spec: PoolSpec, sized: CachedObject | None) -> None:
        """A role that is no longer autoscaled keeps its size. At zero it gets a replica to serve with."""
        given = spec.scalable().get(role)
        if sized and given and given.replicas is None and sized.replicas == 0:
            await self._scope.scale(sized, 1, FIELD_MANAGER)
        self._unreported.pop(role, None)
        await self._set_status({role: None} if _bounds(spec) else None)

    async def _report(self, pool: CachedObject, role: ScalableRole, decision: ScalingDecision) -> None:
        _, reason, message = decision
        await self._set_status({role: {"reason": reason, "message": message}})
        del self._unreported[role]
        self._reason_since.pop(role, None)  # The cache may take a moment to show the new reason.
        log.info("%s: %s: %s: %s", pool.ref, role, reason, message)
        # A pool with no pod to poll yet gets no Event, since its Ready condition says so.
        urls = self._tool_urls() if role == "tools" else self._gateway_urls()
        starting = reason == Reason.SIGNALS_MISSING and not urls
        if reason != Reason.STEADY and not starting:
            message, warning = f"{role}: {message}", reason in _WARNINGS
            await post_event(self._scope.client, pool, reason, message, warns=warning, source=FIELD_MANAGER)

    async def _set_status(self, autoscaling: Object | None) -> None:
        patch = {"metadata": {"uid": self._scope.uid}, "status": {"autoscaling": autoscaling}}
        await self._scope.client.merge_as(FIELD_MANAGER, self._scope.ref, "status", patch)


def _bounds(spec: PoolSpec) -> dict[ScalableRole, AutoscaleSpec]:
    return {role: it.autoscale for role, it in spec.scalable().items() if it.autoscale}


def _reported(pool: CachedObject) -> Object:
    reported: Object = pool.body.get("status", {}).get("autoscaling", {})
    return reported
