"""Shows the results as tables, warnings, JSON and a chart. Text from a server is escaped first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import Any

from tercet.bench.plan import ASSUMED_CONTEXT, BenchPlan
from tercet.bench.settings import BenchSettings
from tercet.bench.summary import BenchSummary, LevelResult, Percentiles, TargetResult
from tercet.common.charts import speed_chart, styles
from tercet.common.tables import format_table
from tercet_core.runtime.logs import printable

FORMAT_VERSION = 1
_CAUSES_SHOWN = 5
_CACHED_SHARE_SHOWN = 0.2
_LATENCIES_A_TRIAL = 5
_TOKENS_TOGETHER_SHOWN = 2
_HEADINGS = (
    *("done", "failed", "req/s", "tok/s", "tok/s\n/user"),
    *("TTFT ms\np50/p99", "TPOT ms\np50/p99", "gap ms\np50/p99", "in\nSLO"),
)


def _describe_load(plan: BenchPlan) -> str:
    settings, count = plan.settings, plan.settings.requests
    if plan.trace:
        prompts = sum(entry.prompt_tokens for entry in plan.trace.entries) / count
        outputs = sum(entry.output_tokens for entry in plan.trace.entries) / count
        return f"Trace of {count:,} requests, on average {prompts:,.0f} tokens in and {outputs:,.0f} out"
    lengths = f"{settings.prompt_tokens:,} tokens in and {settings.output_tokens:,} out"
    if settings.load == "agents":
        tools = f"{settings.tool_tokens:,} from each tool after {settings.pause:g} s"
        return f"Agents, {settings.turns} turns, {lengths}, {tools}"
    return f"{'Poisson arrivals' if settings.load == 'poisson' else 'Fixed concurrency'}, {lengths}"


def report_lines(plan: BenchPlan, results: Sequence[TargetResult]) -> Iterator[str]:
    settings, slo = plan.settings, plan.settings.slo
    yield _describe_load(plan)
    yield from (line[0].upper() + line[1:] for line in (plan.trace.notes if plan.trace else ()))
    yield f"SLOs: TTFT {slo.ttft * 1000:g} ms, TPOT {slo.tpot * 1000:g} ms. Seed {settings.seed}"
    for result in results:
        summaries = result.summaries(settings.slo)
        headings = [settings.unit.replace("requests/s", "rate"), *_HEADINGS] + ["trial"] * bool(result.search)
        yield f"\n{result.label}"
        yield format_table(headings, starmap(_row, summaries)) if summaries else "not measured"
        causes = sum((Counter(summary.errors) for _, summary in summaries), Counter[str]())
        for cause, count in causes.most_common(_CAUSES_SHOWN):
            yield f"{count} failed: {printable(cause)}"
        if others := sum(count for _, count in causes.most_common()[_CAUSES_SHOWN:]):
            yield f"{others} failed for other causes, which --json lists"
        if cached := _cached_share([summary for _, summary in summaries]):
            yield f"Prompt tokens from its cache: {cached:.1%}"
        if result.search:
            yield f"Goodput: {result.search.describe()}"


def _row(point: LevelResult, summary: BenchSummary) -> Iterator[str]:
    yield from (point.label, str(summary.requests - summary.failed), str(summary.failed))
    yield f"{summary.requests_per_second:.2f}"
    yield from map(_figure, (summary.tokens_per_second, summary.tokens_per_second_per_user))
    yield from map(_milliseconds, (summary.ttft, summary.tpot, summary.gap))
    # A trial can fail on requests that are still running, so the share of those that ended would mislead.
    if point.passed is False and summary.unfinished:
        yield "<90%"
    else:
        yield "-" if summary.within_slo is None else f"{int(summary.within_slo * 100 + 1e-9)}%"
    if point.passed is not None:
        yield "pass" if point.passed else "FAIL"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.{0 if value >= 99.95 else 1}f}"


def _milliseconds(values: Percentiles | None) -> str:
    return f"{_figure(values.p50 * 1000)}/{_figure(values.p99 * 1000)}" if values else "-"


def _cached_share(summaries: Sequence[BenchSummary]) -> float:
    return sum(it.cached_tokens for it in summaries) / max(1, sum(it.prompt_tokens for it in summaries))


def _tokens_together(result: TargetResult) -> float:
    """The mean number of tokens that arrived together. Chunks read at the same moment count as one."""
    good = [record for record in result.records() if record.ok]
    return sum(it.output_tokens for it in good) / max(1, sum(len(set(it.chunks)) for it in good))


def warnings(plan: BenchPlan, results: Sequence[TargetResult]) -> Iterator[str]:
    """Reasons why the figures may mislead."""
    if plan.trace:
        yield from plan.trace.warnings
        if plan.settings.context is None:
            yield f"no server gave its context, so {ASSUMED_CONTEXT:,} tokens were assumed; set --context"
        if plan.trace.scale != 1 or plan.trace.clipped:
            yield (
                f"the trace's lengths were multiplied by {plan.trace.scale:.3g},"
                f" and {plan.trace.clipped:,} of its requests were cut to fit the context"
            )
    for result in results:
        for warning in _server_warnings(plan.settings, result):
            yield f"{printable(result.server.name)}: {warning}"


def _server_warnings(settings: BenchSettings, result: TargetResult) -> Iterator[str]:
    pairs = result.summaries(settings.slo)
    summaries = [summary for _, summary in pairs]
    if short := sum(summary.short for summary in summaries):
        why = "" if result.server.ignore_eos else ", since it refuses ignore_eos"
        yield f"{short} answers were shorter than asked for{why}"
    if any(summary.without_usage for summary in summaries):
        yield "it sent no usage, so each chunk was counted as one token"
    if (together := _tokens_together(result)) >= _TOKENS_TOGETHER_SHOWN:
        yield (
            f"tokens came {together:.1f} at a time, from speculation or buffering, so gaps are between"
            " these groups, and TPOT may be too low"
        )
    cached = _cached_share(summaries)
    shares_prefixes = settings.load in ("agents", "trace")
    if not shares_prefixes and not result.server.chat and cached > _CACHED_SHARE_SHOWN:
        yield f"it had {cached:.0%} of the prompts cached; was the seed used before?"
    if result.misses_alone:
        shorter = "--length-scale" if settings.load == "trace" else "--prompt-tokens"
        yield (
            "over 10% of the requests miss the SLOs even with the server to themselves, so no lower rate was"
            f" tried; raise --ttft or --tpot, or lower {shorter}"
        )
    for point, summary in pairs:
        where = f"at {settings.unit} {point.label}"
        if point.overhead.is_bottleneck:
            yield (
                f"{where}, this client may be the bottleneck: it used {point.overhead.cpu_share:.0%} of a"
                f" core, and its timers ran {point.overhead.lag_p90 * 1000:.0f} ms late (p90)"
            )
        best = result.search and result.search.passed == point.level
        if best and summary.latency and summary.seconds < _LATENCIES_A_TRIAL * summary.latency.mean:
            yield f"{where}, the trial was too short to show that the rate can be kept up; raise --requests"


def as_json(
    plan: BenchPlan, results: Sequence[TargetResult], started: str, *, interrupted: bool
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "tercet_version": version("tercet"),
        "started": started,
        "interrupted": interrupted,
        "settings": asdict(plan.settings),
        "servers": [_server_json(plan.settings, result) for result in results],
        "notes": list(plan.trace.notes if plan.trace else ()),
        "warnings": list(warnings(plan, results)),
    }


def _server_json(settings: BenchSettings, result: TargetResult) -> dict[str, Any]:
    server, search = result.server, result.search
    return {
        "name": server.name,
        "url": server.base,
        "model": server.model,
        "context": server.context,
        "api": "chat" if server.chat else "completions",
        "token_ids": server.token_ids and settings.load != "agents",
        "ignore_eos": server.fields.get("ignore_eos", server.ignore_eos),
        "goodput": search and {"at_least": search.passed, "below": search.failed},
        "levels": [
            {
                "level": point.level,
                "passed": point.passed,
                **asdict(summary),
                "client": {
                    "cpu_share": point.overhead.cpu_share,
                    "lag_p90": point.overhead.lag_p90,
                    "bottleneck": point.overhead.is_bottleneck,
                },
            }
            for point, summary in result.summaries(settings.slo)
        ],
    }


def draw_results(path: Path, plan: BenchPlan, results: Sequence[TargetResult]) -> None:
    slo, lines = plan.settings.slo, {}
    for result in results:
        lines[result.label] = [(point.label, summary) for point, summary in result.summaries(slo)]
    draw_chart(path, lines, _describe_load(plan), plan.settings.unit)


def draw_chart(path: Path, lines: dict[str, list[tuple[str, BenchSummary]]], title: str, unit: str) -> None:
    """`lines` has each server's points from the lightest load on, each with its level in `unit`."""
    drawn = [[(text, it) for text, it in line if it.tokens_per_second_per_user] for line in lines.values()]
    incomplete = any(it.failed or it.unfinished for points in drawn for _, it in points)
    note = f"Beside each point: {unit}." + " Hollow: requests failed or were stopped." * incomplete
    with speed_chart(path, f"{printable(title)}\n{note}", len(lines)) as (axes, legend):
        for label, points, (colour, marker) in zip(lines, drawn, styles(), strict=False):
            places = [(it.tokens_per_second_per_user, it.tokens_per_second) for _, it in points]
            (curve,) = axes.plot([x for x, _ in places], [y for _, y in places], color=colour, marker=marker)
            legend.append((curve, printable(label) + ("" if points else ": no figures")))
            for place, (text, it) in zip(places, points, strict=True):
                axes.annotate(text, place, (5, 5), textcoords="offset points", color=colour, fontsize=9)
                if it.failed or it.unfinished:
                    axes.plot(*place, color=colour, marker=marker, markerfacecolor="white")
