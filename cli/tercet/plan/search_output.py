"""Prints a search's results as text."""

from tercet.common.slo import LatencySlo
from tercet.plan.output import VENDOR_MARK, Json, figure, print_notes, print_table
from tercet.plan.search import SLO_SHARE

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
