"""Shows a search's results as text, and as a chart of throughput against per-user speed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tercet.common.charts import speed_chart, styles
from tercet.common.slo import LatencySlo
from tercet.plan.layout import KvStorage
from tercet.plan.output import VENDOR_MARK, Json, figure, print_notes, print_table
from tercet.plan.prefix_reuse import Floats
from tercet.plan.search import SLO_SHARE, LayoutResult
from tercet.plan.traffic import SimulatedTraffic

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
    print(
        f"SLO: TTFT {slo.ttft * 1000:g} ms and TPOT {slo.tpot * 1000:g} ms, for {SLO_SHARE:.0%} of requests"
    )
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


def frontier(found: LayoutResult, traffic: SimulatedTraffic, storage: KvStorage) -> tuple[Floats, Floats]:
    """The steady-state curve, for requests of the mean lengths and with the simulation's cache hits."""
    decode, prefill = found.layout.decode, found.layout.prefill
    prompt, output, replica = traffic.prompts.mean(), traffic.outputs.mean(), decode.replica
    cached, context = prompt * sum(found.outcome.hits), prompt + output / 2
    rows = np.geomspace(1, max(min(decode.batch, replica.kv_tokens / context), 1), 40)
    tpot = replica.step(rows, rows * context).seconds
    if not prefill:
        tpot += (rows - 1) * replica.prompt_delay(prompt - cached, cached) / output
        return 1 / tpot, decode.replicas * rows / tpot
    sending = prompt * replica.token_bytes / storage.link
    fed = prefill.replicas * output / max(prefill.replica.prompt_work(prompt - cached, cached), sending)
    return 1 / tpot, np.minimum(decode.replicas * rows / tpot, fed)


def draw_frontiers(
    path: Path,
    labelled: Sequence[tuple[str, LayoutResult]],
    traffic: SimulatedTraffic,
    slo: LatencySlo,
    storage: KvStorage,
    title: str,
) -> None:
    with speed_chart(path, title, len(labelled) + 1) as (axes, legend):
        for (label, found), (colour, marker) in zip(labelled, styles(), strict=False):
            dashes = "--" if found.layout.from_vendor_figures else "-"
            points = frontier(found, traffic, storage)
            (curve,) = axes.plot(*points, dashes, color=colour, marker=marker, markevery=0.2, markersize=4)
            legend.append((curve, label))
        speed, needed = 1 / slo.tpot, traffic.tokens_per_second
        right, top = max(axes.get_xlim()[1], 1.5 * speed), max(axes.get_ylim()[1], 1.5 * needed)
        axes.set(xlim=(0, right), ylim=(0, top))
        region = axes.fill_between(
            [speed, 2 * right], needed, 2 * top, color="#009E73", alpha=0.12, linewidth=0
        )
        legend.append(
            (region, f"The SLO: {speed:,.0f} tokens/s for each user, and the traffic's {needed:,.0f} in all")
        )
