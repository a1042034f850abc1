"""Turns demand into a number of replicas: up at once, down after `scaleDownAfter`, and always within bounds.

The functions are pure. Their state is passed in and returned as a value, and may be lost at any time.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tercet_core.resources.quantity import to_seconds
from tercet_core.resources.scaling import AutoscaleSpec, ScalableRole, SloSpec
from tercet_core.resources.scaling import ScalingReason as Reason
from tercet_core.settings.reports import WAKE_WAIT_SECONDS, PoolLoad
from tercet_operator.autoscale.demand import (
    DecodeSample,
    Demand,
    add_sample,
    decode_demand,
    prefill_demand,
    tools_demand,
)
from tercet_operator.status.pod_reports import ToolReports

_WARNING_SECONDS = 60.0
"""How long a warning outlasts its cause, so that a load that comes and goes does not repeat it."""


class ScalingDecision(NamedTuple):
    """The size that a role should have, with the reason that its status shows."""

    replicas: int
    reason: Reason
    message: str


class RoleHistory(NamedTuple):
    """What the policy remembers of one role between decisions."""

    peaks: tuple[tuple[float, int], ...] = ()
    """A sliding maximum: the time and size of each need that no later one has matched, highest first."""
    warning: tuple[float, ScalingDecision] | None = None
    unserved_since: float | None = None
    """Since when the role has had pods, but none that serves."""


class ScalingState(NamedTuple):
    """What the policy remembers of one pool between decisions."""

    roles: Mapping[ScalableRole, RoleHistory] = {}
    samples: tuple[DecodeSample, ...] = ()


class ScaleTarget(NamedTuple):
    """An autoscaled role's bounds and current size."""

    bounds: AutoscaleSpec
    replicas: int
    """The size that was last set, which includes replicas that are still starting."""


def decide(
    sizes: Mapping[ScalableRole, ScaleTarget],
    slo: SloSpec,
    load: PoolLoad | None,
    state: ScalingState,
    now: float,
    tools: ToolReports | None = None,
) -> tuple[dict[ScalableRole, ScalingDecision], ScalingState]:
    """Decides for each autoscaled role of one pool. `load` is None if no gateway answered."""
    samples, demands = state.samples, {}
    if load:
        demands["prefill"] = prefill_demand(load, to_seconds(slo.ttft))
        demands["decode"] = decode_demand(load, to_seconds(slo.tpot), samples)
        samples = add_sample(samples, load, now)
    if tools and tools.reports:
        demands["tools"] = tools_demand(tools.reports)
    decisions, histories = {}, {}
    for role, size in sizes.items():
        demand, history = demands.get(role), state.roles.get(role, RoleHistory())
        since = _unserved_since(size, demand, history, now)
        if demand and since is not None and (demand.active or now - since < WAKE_WAIT_SECONDS):
            # Load is measured on workers, so with none a low figure says nothing.
            demand = demand._replace(keep=size.replicas)
        reporter, signal = ("tool worker", tools) if role == "tools" else ("gateway", load)
        complete = signal is not None and signal.complete
        decisions[role], history = _decide_role(size, demand, reporter, complete, history, now)
        histories[role] = history._replace(unserved_since=since)
    return decisions, ScalingState(histories, samples)


def _unserved_since(
    size: ScaleTarget, demand: Demand | None, history: RoleHistory, now: float
) -> float | None:
    if not size.replicas or (demand and demand.serving > 0.5):
        return None
    return now if history.unserved_since is None else history.unserved_since


def _decide_role(
    size: ScaleTarget, demand: Demand | None, reporter: str, complete: bool, history: RoleHistory, now: float
) -> tuple[ScalingDecision, RoleHistory]:
    bounds, replicas = size
    window = to_seconds(bounds.scale_down_after)
    grow = _grow(demand) if demand else 0
    # Load that was not observed, as before a restart of the operator, is assumed to have needed every pod.
    needed = max(grow, math.ceil(demand.keep)) if demand and complete and history.peaks else replicas
    needed = min(max(needed, grow), max(replicas, grow), bounds.max)
    peaks = (*((at, n) for at, n in history.peaks if n > needed and now - at < window), (now, needed))
    wanted = max(grow, min(replicas, peaks[0][1]))
    count = min(max(wanted, bounds.min), bounds.max)

    warning = history.warning if history.warning and now - history.warning[0] < _WARNING_SECONDS else None
    if count != replicas:
        reason, message = _why_changed(size, count, demand, grow)
        return ScalingDecision(count, reason, f"from {replicas} to {count}: {message}"), RoleHistory(peaks)
    if demand is None:
        message = f"no {reporter} reports its load, so the size is held"
        return ScalingDecision(count, Reason.SIGNALS_MISSING, message), RoleHistory(peaks)
    if demand.unreachable:
        warning = now, ScalingDecision(count, Reason.TPOT_UNREACHABLE, demand.unreachable)
    if grow > bounds.max:
        warning = now, ScalingDecision(count, Reason.AT_MAXIMUM, f"max is {bounds.max}, but {demand.message}")
    if warning:
        return warning[1]._replace(replicas=count), RoleHistory(peaks, warning)
    if not complete:
        message = f"not every {reporter} reports its load, so no pod is removed"
        return ScalingDecision(count, Reason.SIGNALS_MISSING, message), RoleHistory(peaks)
    return ScalingDecision(count, Reason.STEADY, "the load calls for no change"), RoleHistory(peaks)


def _grow(demand: Demand) -> int:
    """Limits a step up by the workers that already serve, because a backlog grows while pods start."""
    serving = math.floor(demand.serving + 0.01)
    return max(int(demand.active), min(math.ceil(demand.grow), max(2 * serving, serving + 2)))


def _why_changed(size: ScaleTarget, count: int, demand: Demand | None, grow: int) -> tuple[Reason, str]:
    bounds, replicas = size
    if demand and count > replicas and grow >= count:
        if replicas == 0:
            return Reason.WOKEN, "a request has arrived"
        return demand.reason, demand.message
    if not bounds.min <= replicas <= bounds.max:
        return Reason.OUT_OF_BOUNDS, f"min is {bounds.min} and max is {bounds.max}"
    if count == 0:
        return Reason.IDLE, f"there was no work for {bounds.scale_down_after}"
    return Reason.LOAD_FELL, f"no more were needed for {bounds.scale_down_after}"
