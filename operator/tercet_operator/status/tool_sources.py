"""Polls a pool's tool workers, and writes whether its sandbox and MCP servers work to `status.toolSources`.

A source that is down never affects `Ready`, because the other tools and the model still serve. The poller
also sets each pod's deletion cost to its number of tenants, so that scaling down removes the least state.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tercet_core.resources.status import ToolSourceStatus
from tercet_core.resources.tools import PYTHON, ToolsSpec
from tercet_core.settings.reports import ToolProviderState, ToolReport
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import POD
from tercet_operator.status.pod_reports import poll_tools, tool_urls
from tercet_operator.status.poller import PoolPoller
from tercet_operator.status.writer import post_event, status_of

log = logging.getLogger(__name__)

FIELD_MANAGER = "tercet-tool-sources"
GAP_SECONDS = 15.0
"""How long the last status is kept while a worker does not answer."""
REWORD_SECONDS = 60.0
"""The least time between two writes that change no state, since an error's text may differ on each try."""

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
"""Of the ready pods, a ReplicaSet that shrinks removes those with the lowest. A pod without it has 0."""

_MAX_REASON = 400
_NOT_ISOLATED = (
    "a worker's image is from Tercet 0.1.0, so all tenants share this server, and a command is not confined; "
    "replace spec.image, and rebuild spec.tools.image if it is set"
)


def tool_sources(
    tools: ToolsSpec, reports: Sequence[ToolReport], *, isolated: bool = True
) -> list[ToolSourceStatus]:
    """The state of each source in the spec. During a rollout, workers may report others too.

    Without `isolated`, some worker cannot keep tenants apart, and each MCP server that is up says so.
    """
    states = {PYTHON: [report.sandbox for report in reports]} if tools.builtin else {}
    states |= {it.name: [report.servers.get(it.name) for report in reports] for it in tools.mcp_servers}
    warnings = {} if isolated else {it.name: _NOT_ISOLATED for it in tools.mcp_servers}
    return [_source(name, [*filter(None, each)], warnings.get(name)) for name, each in states.items()]


def _source(name: str, states: Sequence[ToolProviderState], warning: str | None) -> ToolSourceStatus:
    if down := sorted(it.reason for it in states if it.state == "down"):
        where = f"on {len(down)} of {len(states)} workers: " if len(down) < len(states) else ""
        return ToolSourceStatus(name=name, state="Down", reason=(where + down[0])[:_MAX_REASON])
    if offered := [it.tools for it in states if it.state == "up"]:
        return ToolSourceStatus(name=name, state="Up", tools=max(offered), reason=warning)
    return ToolSourceStatus(name=name, state="Starting" if states else "Unknown")


@dataclass
class ToolSourcePoller(PoolPoller):
    """The poller that keeps one pool's `status.toolSources` current."""

    purpose = "report on the tools of"

    _heard_at: float = field(default_factory=time.monotonic)
    _written_at: float = field(default_factory=time.monotonic)

    @staticmethod
    def applies_to(pool: CachedObject) -> bool:
        return "tools" in pool.body.get("spec", {}) or "toolSources" in pool.body.get("status", {})

    async def poll(self) -> None:
        pods = [it for it in self._scope.all(POD) if tool_urls(self._scope.ref.name, [it])]
        reports = [report for report in await asyncio.gather(*map(self._poll_pod, pods)) if report]
        complete = bool(pods) and len(reports) == len(pods)
        if not (current := self._current()):
            return
        (pool, spec), now = current, time.monotonic()
        if complete:
            self._heard_at = now
        elif spec.tools and now - self._heard_at < GAP_SECONDS:
            return
        isolated = all("tenants" in report.model_fields_set for report in reports)
        old = status_of(pool).tool_sources or []
        new = tool_sources(spec.tools, reports, isolated=isolated) if spec.tools else []
        if new == old or (_states(new) == _states(old) and now - self._written_at < REWORD_SECONDS):
            return

        # With the version, a cache that lags causes a conflict and not a second Event.
        metadata = {"resourceVersion": pool.metadata["resourceVersion"]}
        status = {"toolSources": [source.to_dict() for source in new] or None}
        patch = {"metadata": metadata, "status": status}
        await self._scope.client.merge_as(FIELD_MANAGER, pool.ref, "status", patch)
        self._written_at, before = now, _states(old)
        for source in new:
            state, was = _state(source), before.get(source.name)
            if state in ("Down", "NotIsolated") and state != was:
                await self._post_event(pool, f"Tools{state}", f"{source.name}: {source.reason}", warning=True)
            elif state == "Up" and was == "Down":
                await self._post_event(pool, "ToolsUp", f"{source.name} can be used again", warning=False)

    async def _poll_pod(self, pod: CachedObject) -> ToolReport | None:
        """Returns the worker's report, and updates its pod's deletion cost from it."""
        name = self._scope.ref.name
        reports, _ = await poll_tools(self._session, name, tool_urls(name, [pod]))
        if not reports:
            return None
        if (cost := str(reports[0].tenants)) != pod.metadata.get("annotations", {}).get(DELETION_COST, "0"):
            await self._scope.client.merge(pod.ref, {"metadata": {"annotations": {DELETION_COST: cost}}})
        return reports[0]

    async def _post_event(self, pool: CachedObject, reason: str, message: str, *, warning: bool) -> None:
        log.info("%s: %s: %s", self._scope.ref, reason, message)
        await post_event(self._scope.client, pool, reason, message, warns=warning, source=FIELD_MANAGER)


def _states(sources: Sequence[ToolSourceStatus]) -> dict[str, str]:
    return {source.name: _state(source) for source in sources}


def _state(source: ToolSourceStatus) -> str:
    return "NotIsolated" if source.reason == _NOT_ISOLATED else source.state
