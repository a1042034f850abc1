"""Runs `tercet bench`: checks the arguments, probes the servers, measures, and reports even if stopped."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import uvloop

from tercet.bench.client import BenchTarget
from tercet.bench.plan import BenchPlan, make_plan, with_common_prompt_format
from tercet.bench.probe import probe
from tercet.bench.report import ChartLine, as_json, describe_load, draw_chart, report_lines, warnings
from tercet.bench.results import TargetResult, level_text
from tercet.bench.runner import measure
from tercet.bench.settings import BenchSettings, read_outputs, read_servers, read_settings
from tercet.common.arguments import UsageError
from tercet.common.charts import check_chart
from tercet.common.signals import stop_signals
from tercet.common.traces.reader import read_trace
from tercet.common.traces.trace import TrafficTrace
from tercet_core.errors import TercetError
from tercet_core.runtime.logs import printable
from tercet_core.runtime.open_files import raise_open_file_limit

INTERRUPTED = 130
_STANDARD_OUTPUT = Path("-")


def run_benchmark(arguments: Mapping[str, Any]) -> int:
    """Returns the exit code."""
    settings = read_settings(arguments)
    servers = read_servers(arguments, settings, os.environ)
    json_path, chart_path = read_outputs(arguments)
    if json_path and json_path != _STANDARD_OUTPUT:
        _check_writable(json_path)
    if chart_path:
        check_chart(chart_path)
        _check_writable(chart_path)
    trace = _trace(Path(settings.trace), settings, arguments) if settings.trace else None
    raise_open_file_limit()

    servers = uvloop.run(_probe_all(servers, settings, arguments["api"]))
    plan = make_plan(settings, servers, trace)
    results = [TargetResult(server) for server in servers]
    started = datetime.now(UTC).isoformat(timespec="seconds")
    interrupted = uvloop.run(_measure_until_stopped(plan, results))

    document = json.dumps(as_json(plan, results, started, interrupted=interrupted), indent=2) + "\n"
    # Write the files first, because the pipe or terminal may have closed.
    saved = [
        _save(json_path, lambda path: path.write_text(document)),
        _save(chart_path, lambda path: _draw(path, plan, results)),
    ]
    if json_path == _STANDARD_OUTPUT:
        print(document, end="")
    stream = sys.stderr if json_path == _STANDARD_OUTPUT else sys.stdout
    print(*report_lines(plan, results), sep="\n", file=stream, flush=True)
    for warning in warnings(plan, results):
        print(f"warning: {warning}", file=sys.stderr)
    if interrupted:
        print("warning: stopped early; requests that were still running are left out", file=sys.stderr)
        return INTERRUPTED
    return 0 if all(saved) and not any(map(_only_failed, results)) else 1


def _trace(path: Path, settings: BenchSettings, arguments: Mapping[str, Any]) -> TrafficTrace:
    """Reads the trace, and prints its warnings at once: in the wrong unit it can take days to replay."""
    unit, block_tokens = arguments["time_unit"], arguments["block_tokens"]
    trace = read_trace(path, settings.requests or None, time_unit=unit, block_tokens=block_tokens)
    for warning in trace.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return trace


async def _probe_all(
    servers: Sequence[BenchTarget], settings: BenchSettings, api: str | None
) -> list[BenchTarget]:
    first = api == "chat" if api else settings.load == "agents"
    apis = (first,) if api else (first, not first)
    try:
        found = [await probe(server, apis, settings.timeout) for server in servers]
        if len({server.chat for server in found}) > 1:  # Try for one API that all servers have.
            found = [await probe(server, apis[::-1], settings.timeout) for server in servers]
    except TercetError as error:
        raise TercetError(printable(str(error))) from None
    return with_common_prompt_format(found)


async def _measure_until_stopped(plan: BenchPlan, results: Sequence[TargetResult]) -> bool:
    task = asyncio.create_task(measure(plan, results))
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
    return task.cancelled()


def _only_failed(result: TargetResult) -> bool:
    records = result.records()
    return any(record.error for record in records) and not any(record.ok for record in records)


def _check_writable(path: Path) -> None:
    """Checks the path without overwriting earlier results."""
    try:
        if not path.exists():
            path.touch()
            path.resolve().unlink()
        elif not path.is_fifo():
            path.open("a").close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _save(path: Path | None, write: Callable[[Path], object]) -> bool:
    try:
        if path and path != _STANDARD_OUTPUT:
            write(path)
    except OSError as error:
        print(f"error: cannot write {path}: {error.strerror}", file=sys.stderr)
        return False
    return True


def _draw(path: Path, plan: BenchPlan, results: Sequence[TargetResult]) -> None:
    lines = []
    for result in results:
        points = [(level_text(point.level), it) for point, it in result.summaries(plan.settings.slo)]
        lines.append(ChartLine(result.label, points))
    draw_chart(path, lines, describe_load(plan), plan.settings.unit)
