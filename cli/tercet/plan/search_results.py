"""Turns a search's results into JSON rows, a verdict and notes. No I/O."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tercet.common.slo import LatencySlo
from tercet.plan.deploy import PlannedManifest
from tercet.plan.layout import CandidateLayout
from tercet.plan.options import PlanInputs
from tercet.plan.output import VENDOR_MARK, Json, dollars_per_million, figure
from tercet.plan.prefix_reuse import Floats
from tercet.plan.replica import PlannedReplica
from tercet.plan.search import SLO_SHARE, LayoutResult, share_met
from tercet.plan.simulate import unloaded
from tercet.plan.traffic import SimulatedTraffic

_CHEAPEST_SHOWN = 4


def describe(
    found: LayoutResult, deployment: PlannedManifest, traffic: SimulatedTraffic, slo: LatencySlo
) -> Json:
    (layout, outcome), tokens = found, traffic.tokens_per_second
    answering = outcome.ttft + outcome.tpot * np.maximum(traffic.outputs - 1, 1e-9)
    turns = traffic.turns
    return {
        "layout": str(layout),
        "kind": layout.kind,
        "profile": layout.profile,
        "roles": {
            name: {
                "accelerator": it.replica.device.name,
                "devices": it.replica.count,
                "replicas": it.replicas,
            }
            for name, it in layout.roles.items()
        },
        "max_batch": layout.decode.batch,
        "kv": layout.decode.replica.kv,
        "devices": layout.devices,
        "dollars_per_hour": layout.dollars_per_hour,
        "dollars_per_million_tokens": dollars_per_million(layout.dollars_per_hour, tokens),
        "tokens_per_second_per_watt": layout.watts and tokens / layout.watts,
        "ttft_p90_ms": _p90_ms(outcome.ttft),
        "tpot_p90_ms": _p90_ms(outcome.tpot),
        "percent_in_slo": 100 * share_met(outcome, slo),
        "prefix_hits": dict(zip(("hot", "warm", "cold"), outcome.hits, strict=True)),
        "job_seconds": turns.count * float(np.median(answering)) + (turns.count - 1) * turns.tool_seconds,
        "deployable": not deployment.obstacle,
        "modelled_from_vendor_figures": layout.from_vendor_figures,
        "obstacle": deployment.obstacle or None,
    }


def worth_showing(rows: Sequence[Json]) -> list[int]:
    """The ranked rows to print: the cheapest few, and the first of each kind, class and deployability."""
    firsts: dict[object, int] = {}
    for index, it in enumerate(rows):
        for trait in (it["kind"], it["deployable"], (it["roles"]["decode"]["accelerator"], len(it["roles"]))):
            firsts.setdefault(trait, index)
    return sorted({*range(min(_CHEAPEST_SHOWN, len(rows))), *firsts.values()})


def verdict(layouts: Sequence[CandidateLayout]) -> str:
    """Says whether splitting prefill from decode wins. `layouts` are ranked, single pools first in a tie."""
    best = layouts[0]
    other = next((it for it in layouts if bool(it.prefill) != bool(best.prefill)), None)
    winner, loser = ("Splitting wins", "single pool") if best.prefill else ("Not splitting wins", "split")
    if not other:
        return f"{winner}: no {loser} meets the SLO."
    if best.dollars_per_hour and other.dollars_per_hour:
        more = other.dollars_per_hour / best.dollars_per_hour - 1
        return f"{winner}: the cheapest {loser} costs {f'{more:.0%} more' if more else 'the same'}."
    if best.dollars_per_hour:
        return f"{winner} among the classes with a price, where no {loser} meets the SLO."
    return f"{winner}, with {best.devices} devices: the best {loser} takes {other.devices}."


def cautions(
    layout: CandidateLayout, deployment: PlannedManifest, inputs: PlanInputs, traffic: SimulatedTraffic
) -> Iterator[str]:
    """Notes to read before applying the layout's manifest."""
    if deployment.caution:
        yield deployment.caution
    if Path(inputs.model.source).is_absolute():
        yield "the manifest names a folder of this machine; mount it with a podTemplate, or give a hub id"
    if overlong := int(np.sum(traffic.prompts + traffic.outputs > layout.longest_request)):
        yield f"{layout} has no room for {overlong:,} of the requests, which count as misses"


def shortfalls(classes: Sequence[Sequence[PlannedReplica]], traffic: SimulatedTraffic) -> Iterator[str]:
    """What each class could do at best, for when nothing meets the SLO."""
    for sizes in classes:
        outcomes = [unloaded(it, traffic, reads=True, decodes=True) for it in sizes]
        ttft = min(filter(None, (_p90_ms(it.ttft) for it in outcomes)), default=None)
        tpot, device = min(_p90_ms(it.tpot) or 0 for it in outcomes), sizes[0].device
        mark = f" ({VENDOR_MARK})" if device.from_vendor_figures else ""
        if ttft:
            yield f"{device.name}, unloaded: TTFT {figure(ttft)} ms and TPOT {figure(tpot)} ms{mark}"
    if classes:
        fixed = classes[0][0].constants.request_seconds
        yield f"Every TTFT includes a fixed {1000 * fixed:.0f} ms, which was fitted to servers under load."


def _p90_ms(seconds: Floats) -> float | None:
    value = float(np.quantile(seconds, SLO_SHARE, method="inverted_cdf"))
    return 1000 * value if np.isfinite(value) else None
