"""Turns a search's results into JSON rows, a verdict, notes, text and a chart."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tercet.common.arguments import LatencySlo
from tercet.common.charts import speed_chart, styles
from tercet.plan.deploy import PlannedManifest
from tercet.plan.layout import CandidateLayout, KvStorage
from tercet.plan.options import PlanInputs
from tercet.plan.output import VENDOR_MARK, Json, dollars_per_million, figure, print_notes, print_table
from tercet.plan.replica import Replica
from tercet.plan.search import SLO_SHARE, LayoutResult, LayoutSearch, share_met
from tercet.plan.simulate import unloaded
from tercet.plan.traffic import Floats, Traffic

_CHEAPEST_SHOWN = 4
_COLUMNS = {
    "replicas x devices, prefill > decode": "layout",
    "profile": "profile",
    "$/h": "dollars_per_hour",
    "$/M\ntokens": "dollars_per_million_tokens",
    "tokens/s\na watt": "tokens_per_second_per_watt",
    "TTFT ms\np90": "ttft_p90_ms",
    "TPOT ms\np90": "tpot_p90_ms",
    "% in\nSLO": "percent_in_slo",
    "": "remark",
}


def label(row: Json) -> str:
    """A layout's entry in the chart's legend."""
    marks = [VENDOR_MARK] * row["modelled_from_vendor_figures"] + ["not deployable"] * (not row["deployable"])
    return f"{row['layout']} ({', '.join([row['kind'], *marks])})"


def print_search(result: Json, shown: list[int], slo: LatencySlo) -> None:
    rows, traffic = result["layouts"], {name: figure(value) for name, value in result["traffic"].items()}
    load = "{requests} requests at {rate} a second, on average {mean_input} tokens in and {mean_output} out"
    print("{model} in {weights}".format_map(result), load.format_map(traffic), sep="\n")
    ttft, tpot = slo.ttft * 1000, slo.tpot * 1000
    print(f"SLO: TTFT {ttft:g} ms and TPOT {tpot:g} ms, for {SLO_SHARE:.0%} of requests")
    if rows:
        _print_layouts([rows[index] for index in shown])
    print(*result["verdict"], sep="\n")
    if result["best_deployable"] is not None:
        best = rows[result["best_deployable"]]
        print(f"The best that Tercet can deploy: {best['layout']}.")
        if hits := [f"{share:.0%} {tier}" for tier, share in best["prefix_hits"].items() if share]:
            print(f"Its prompt tokens from caches: {', '.join(hits)}.")
        if result["traffic"]["tool_calls_at_once"]:
            calls = traffic["tool_calls_at_once"]
            print(f"A job takes {figure(best['job_seconds'])} s, and {calls} tool calls run at once.")
    elif rows:
        print("Tercet can deploy none of these.")
    print_notes(result["notes"])


def _print_layouts(rows: list[Json]) -> None:
    obstacles = list(dict.fromkeys(it["obstacle"] for it in rows if it["obstacle"]))

    def remark(row: Json) -> str:
        marks = [f"not deployable [{obstacles.index(row['obstacle']) + 1}]"] if row["obstacle"] else []
        return ", ".join(marks + [VENDOR_MARK] * row["modelled_from_vendor_figures"])

    print_table(_COLUMNS, [row | {"remark": remark(row)} for row in rows])
    for number, obstacle in enumerate(obstacles, 1):
        print(f"[{number}] {obstacle}")


def frontier(found: LayoutResult, traffic: Traffic, storage: KvStorage) -> tuple[Floats, Floats]:
    """The steady-state curve, for requests of the mean lengths and with the simulation's cache hits."""
    decode, prefill = found.layout.decode, found.layout.prefill
    prompt, output, replica = traffic.prompts.mean(), traffic.outputs.mean(), decode.replica
    cached, context = prompt * sum(found.outcome.hits), prompt + output / 2
    rows = np.geomspace(1, max(min(decode.rows, replica.sequences(context)), 1), 40)
    tpot = replica.step(rows, context).seconds
    if not prefill:
        tpot += (rows - 1) * replica.prompt_delay(prompt - cached, cached) / replica.data / output
        return 1 / tpot, decode.replicas * rows / tpot
    sending = replica.sent_bytes.of(prompt) / storage.link
    fed = prefill.replicas * output / max(prefill.replica.prompt_work(prompt - cached, cached), sending)
    return 1 / tpot, np.minimum(decode.replicas * rows / tpot, fed)


def draw_frontiers(
    path: Path, labelled: list[tuple[str, LayoutResult]], search: LayoutSearch, model: str
) -> None:
    traffic, slo = search.traffic, search.slo
    with speed_chart(path, f"{model}, predicted", len(labelled) + 1) as (axes, legend):
        for (label, found), (colour, marker) in zip(labelled, styles(), strict=False):
            dashes = "--" if found.layout.from_vendor_figures else "-"
            points = frontier(found, traffic, search.storage)
            (curve,) = axes.plot(*points, dashes, color=colour, marker=marker, markevery=0.2, markersize=4)
            legend.append((curve, label))
        speed, needed = 1 / slo.tpot, traffic.tokens_per_second
        right, top = max(axes.get_xlim()[1], 1.5 * speed), max(axes.get_ylim()[1], 1.5 * needed)
        axes.set(xlim=(0, right), ylim=(0, top))
        area = axes.fill_between([speed, 2 * right], needed, 2 * top, color="#009E73", alpha=0.12, lw=0)
        label = f"The SLO: {speed:,.0f} tokens/s for each user, and the traffic's {needed:,.0f} in all"
        legend.append((area, label))


def describe(found: LayoutResult, deployment: PlannedManifest, traffic: Traffic, slo: LatencySlo) -> Json:
    (layout, outcome), tokens = found, traffic.tokens_per_second
    answering = outcome.ttft + outcome.tpot * np.maximum(traffic.outputs - 1, 1e-9)
    turns = traffic.turns
    return {
        "layout": str(layout),
        "kind": layout.kind,
        "profile": layout.profile,
        "roles": {name: role.to_dict() for name, role in layout.roles.items()},
        "max_batch": layout.decode.rows,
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
    layout: CandidateLayout, deployment: PlannedManifest, inputs: PlanInputs, traffic: Traffic
) -> Iterator[str]:
    """Notes to read before applying the layout's manifest."""
    if deployment.caution:
        yield deployment.caution
    if Path(inputs.model.source).is_absolute():
        yield "the manifest names a folder of this machine; mount it with a podTemplate, or give a hub id"
    if overlong := int(np.sum(traffic.prompts + traffic.outputs > layout.longest_request)):
        yield f"{layout} has no room for {overlong:,} of the requests, which count as misses"


def shortfalls(classes: Sequence[Sequence[Replica]], traffic: Traffic) -> Iterator[str]:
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
