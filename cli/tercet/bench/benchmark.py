"""Runs `tercet bench`: checks the arguments, probes the servers, measures, and reports even if stopped."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import uvloop

from tercet.bench.plan import BenchPlan, make_plan
from tercet.bench.probe import probe_all
from tercet.bench.report import as_json, draw_results, report_lines, warnings
from tercet.bench.runner import measure
from tercet.bench.settings import read_servers, read_settings
from tercet.bench.summary import TargetResult
from tercet.common.arguments import Arguments, UsageError
from tercet.common.charts import check_chart
from tercet.common.signals import stop_signals
from tercet.common.traces.reader import load_trace
from tercet_core.runtime.open_files import raise_open_file_limit

INTERRUPTED = 130
_STANDARD_OUTPUT = Path("-")


def run_benchmark(arguments: Arguments) -> int:
    """Returns the exit code."""
    settings = read_settings(arguments)
    servers = read_servers(arguments, settings, os.environ)
    json_path, chart_path = arguments["json"], arguments["chart"]
    files = [path.resolve() for path in (json_path, chart_path, arguments["trace"]) if path]
    if len(set(files)) < len(files):
        raise UsageError("--json, --chart and --trace must be different files")
    if json_path and json_path != _STANDARD_OUTPUT:
        _check_writable(json_path)
    if chart_path:
        check_chart(chart_path)
        _check_writable(chart_path)
    trace = load_trace(arguments, settings.requests or None) if settings.trace else None
    raise_open_file_limit()

    servers = uvloop.run(probe_all(servers, settings, arguments["api"]))
    plan = make_plan(settings, servers, trace)
    results = [TargetResult(server) for server in servers]
    started = datetime.now(UTC).isoformat(timespec="seconds")
    interrupted = uvloop.run(_measure_until_stopped(plan, results))

    document = json.dumps(as_json(plan, results, started, interrupted=interrupted), indent=2) + "\n"
    # Write the files first, because the pipe or terminal may have closed.
    saved = [
        _save(json_path, lambda path: path.write_text(document)),
        _save(chart_path, lambda path: draw_results(path, plan, results)),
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
