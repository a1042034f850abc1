"""The results as a table, as warnings and as JSON. What a server sent is only ever shown as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import starmap
from typing import Any

from tercet.bench.plan import ASSUMED_CONTEXT, BenchPlan
from tercet.bench.results import LevelResult, TargetResult, level_text
from tercet.bench.settings import BenchSettings, LoadPattern
from tercet.bench.summary import BenchSummary, Percentiles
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


def describe_load(plan: BenchPlan) -> str:
    it = plan.settings
    if plan.trace:
        prompts = sum(entry.prompt_tokens for entry in plan.trace.entries) / it.requests
        outputs = sum(entry.output_tokens for entry in plan.trace.entries) / it.requests
        return (
            f"Trace of {it.requests:,} requests, on average {prompts:,.0f} tokens in and {outputs:,.0f} out"
        )
    lengths = f"{it.prompt_tokens:,} tokens in and {it.output_tokens:,} out"
    if it.load is LoadPattern.AGENTS:
        return f"Agents, {it.turns} turns, {lengths}, {it.tool_tokens:,} from each tool after {it.pause:g} s"
    return f"{'Poisson arrivals' if it.load is LoadPattern.POISSON else 'Fixed concurrency'}, {lengths}"


def report_lines(plan: BenchPlan, curves: Sequence[TargetResult]) -> Iterator[str]:
    it = plan.settings
    yield describe_load(plan)
    yield from (line[0].upper() + line[1:] for line in (plan.trace.reading if plan.trace else ()))
    yield f"SLOs: TTFT {it.slo.ttft * 1000:g} ms, TPOT {it.slo.tpot * 1000:g} ms. Seed {it.seed}"
    for curve in curves:
        summaries = curve.summaries(it.slo)
        headings = (it.unit.replace("requests/s", "rate"), *_HEADINGS, *(["trial"] if curve.search else []))
        yield f"\n{curve.label}"
        yield format_table(headings, starmap(_row, summaries)) if summaries else "not measured"
        causes = sum((Counter(summary.errors) for _, summary in summaries), Counter[str]())
        for cause, count in causes.most_common(_CAUSES_SHOWN):
            yield f"{count} failed: {printable(cause)}"
        if others := sum(count for _, count in causes.most_common()[_CAUSES_SHOWN:]):
            yield f"{others} failed for other causes, which --json lists"
        if cached := _cached_share([summary for _, summary in summaries]):
            yield f"Prompt tokens from its cache: {cached:.1%}"
        if curve.search:
            yield f"Goodput: {curve.search.describe()}"


def _row(point: LevelResult, it: BenchSummary) -> Iterator[str]:
    yield from (level_text(point.level), str(it.requests - it.failed), str(it.failed))
    yield f"{it.requests_per_second:.2f}"
    yield from map(_figure, (it.tokens_per_second, it.tokens_per_second_per_user))
    yield from map(_milliseconds, (it.ttft, it.tpot, it.gap))
    # A trial can fail on requests that are still running, so the share of those that ended would mislead.
    if point.passed is False and it.unfinished:
        yield "<90%"
    else:
        yield "-" if it.within_slo is None else f"{int(it.within_slo * 100 + 1e-9)}%"
    if point.passed is not None:
        yield "pass" if point.passed else "FAIL"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.{0 if value >= 99.95 else 1}f}"


def _milliseconds(spread: Percentiles | None) -> str:
    return f"{_figure(spread.p50 * 1000)}/{_figure(spread.p99 * 1000)}" if spread else "-"


def _cached_share(summaries: Sequence[BenchSummary]) -> float:
    return sum(it.cached_tokens for it in summaries) / max(1, sum(it.prompt_tokens for it in summaries))


def _tokens_together(curve: TargetResult) -> float:
    """Chunks that were read at the same moment count as one."""
    good = [record for record in curve.records() if record.ok]
    return sum(it.output_tokens for it in good) / max(1, sum(len(set(it.chunks)) for it in good))


def warnings(plan: BenchPlan, curves: Sequence[TargetResult]) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    if plan.trace:
        yield from plan.trace.doubts
        if plan.settings.context is None:
            yield f"no server gave its context, so {ASSUMED_CONTEXT:,} tokens were assumed; set --context"
        if plan.trace.scale != 1 or plan.trace.clipped:
            yield (
                f"the trace's lengths were multiplied by {plan.trace.scale:.3g},"
                f" and {plan.trace.clipped:,} of its requests were cut to fit the context"
            )
    for curve in curves:
        for warning in _server_warnings(plan.settings, curve):
            yield f"{printable(curve.server.name)}: {warning}"


def _server_warnings(settings: BenchSettings, curve: TargetResult) -> Iterator[str]:
    pairs = curve.summaries(settings.slo)
    summaries = [summary for _, summary in pairs]
    if short := sum(summary.short for summary in summaries):
        why = "" if curve.server.ignore_eos else ", since it refuses ignore_eos"
        yield f"{short} answers were shorter than asked for{why}"
    if any(summary.without_usage for summary in summaries):
        yield "it sent no usage, so each chunk was counted as one token"
    if (together := _tokens_together(curve)) >= _TOKENS_TOGETHER_SHOWN:
        yield (
            f"tokens came {together:.1f} at a time, from speculation or buffering, so gaps are between"
            " these groups, and TPOT may be too low"
        )
    cached = _cached_share(summaries)
    shares_prefixes = settings.load in (LoadPattern.AGENTS, LoadPattern.TRACE)
    if not shares_prefixes and not curve.server.chat and cached > _CACHED_SHARE_SHOWN:
        yield f"it had {cached:.0%} of the prompts cached; was the seed used before?"
    if curve.misses_alone:
        shorter = "--length-scale" if settings.load is LoadPattern.TRACE else "--prompt-tokens"
        yield (
            "over 10% of the requests miss the SLOs even with the server to themselves, so no lower rate was"
            f" tried; raise --ttft or --tpot, or lower {shorter}"
        )
    for point, summary in pairs:
        where = f"at {settings.unit} {level_text(point.level)}"
        if point.effort.is_bottleneck:
            yield (
                f"{where}, this client may be the bottleneck: it used {point.effort.cpu_share:.0%} of a"
                f" core, and its timers ran {point.effort.lag_p90 * 1000:.0f} ms late (p90)"
            )
        best = curve.search and curve.search.passed == point.level
        if best and summary.latency and summary.seconds < _LATENCIES_A_TRIAL * summary.latency.mean:
            yield f"{where}, the trial was too short to show that the rate can be kept up; raise --requests"


def as_json(
    plan: BenchPlan, curves: Sequence[TargetResult], started: str, *, interrupted: bool
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "tercet_version": version("tercet"),
        "started": started,
        "interrupted": interrupted,
        "settings": asdict(plan.settings),
        "servers": [_server_json(plan.settings, curve) for curve in curves],
        "notes": list(plan.trace.reading if plan.trace else ()),
        "warnings": list(warnings(plan, curves)),
    }


def _server_json(settings: BenchSettings, curve: TargetResult) -> dict[str, Any]:
    server, search = curve.server, curve.search
    return {
        "name": server.name,
        "url": server.base,
        "model": server.model,
        "context": server.context,
        "api": "chat" if server.chat else "completions",
        "token_ids": server.token_ids and settings.load is not LoadPattern.AGENTS,
        "ignore_eos": server.fields.get("ignore_eos", server.ignore_eos),
        "goodput": search and {"at_least": search.passed, "below": search.failed},
        "levels": [
            {
                "level": point.level,
                "passed": point.passed,
                **asdict(summary),
                "client": {
                    "cpu_share": point.effort.cpu_share,
                    "lag_p90": point.effort.lag_p90,
                    "bottleneck": point.effort.is_bottleneck,
                },
            }
            for point, summary in curve.summaries(settings.slo)
        ],
    }
