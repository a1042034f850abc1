"""Measure Tercet beside the peers that it is pointed at. Rows say how to supply a missing one."""

import argparse
import os
import signal
import sys
import time
import traceback
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any

from compare import MODELS, ONCE, OWN_MODELS, ROWS, machine, results
from compare.run import PEERS, BenchRun, MissingPeerError, RowError
from tercet_core.errors import TercetError
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings


def main() -> int:
    options = _parser().parse_args()
    if options.table:
        print(results.merge(options.out))
        return 0
    sources = [MODELS.get(model.upper(), model) for model in options.model or MODELS]
    rows = [row for row in ROWS if options.only is None or row in options.only]
    plan = rows_by_model(sources, rows)
    needed = [*plan, *(MODELS.values() if "models" in rows else ())]
    folders = {it: fetch_model(ModelSettings(name="model", source=it), weights=True) for it in needed}
    machine.isolate()
    os.sched_setaffinity(0, machine.two_cores())
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    peers = {name: path for name in PEERS if (path := getattr(options, name))}
    conditions = machine.describe(peers) | {"quick": options.quick}
    sound = True
    try:
        for source, its_rows in plan.items():
            out = options.out.absolute()
            run = BenchRun(
                source, folders[source], out, peers, options.rounds, options.quick, options.vllm_args
            )
            with run.stack:
                for row in its_rows:
                    sound &= _measure(run, row, conditions)
    finally:
        print(results.merge(options.out))
        print(f"\nThe table, the JSON and the servers' logs are in {options.out}.", file=sys.stderr)
    return 0 if sound else 1


def rows_by_model(sources: list[str], rows: list[str]) -> dict[str, list[str]]:
    """The rows that each model runs. A model with none is left out, and so is not downloaded."""
    plan: dict[str, list[str]] = {source: [] for source in sources}
    for row in rows:
        models = [OWN_MODELS[row]] if row in OWN_MODELS else sources[:1] if row in ONCE else sources
        for source in dict.fromkeys(models):
            plan.setdefault(source, []).append(row)
    return {source: its_rows for source, its_rows in plan.items() if its_rows}


def _measure(run: BenchRun, row: str, conditions: dict[str, Any]) -> bool:
    """One row. Its failure is recorded, and does not stop the others."""
    print(f"{run.model}: {row}", file=sys.stderr)
    began, started = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
    record = results.RowResult(run.model, row, conditions | {"began": began}, error="it was interrupted")
    run.skipped = record.skipped
    module, _, function = ROWS[row].partition(":")
    try:
        for measurement in getattr(import_module(f"compare.{module}"), function)(run):
            record.findings.append(measurement)
            results.save(record, run.out)
            print("  " + "  ".join(filter(None, results.cells("", measurement))), file=sys.stderr)
        record.error = None
    except MissingPeerError as missing:
        record.skipped.append(str(missing))
        record.error = None
    except RowError as error:
        record.error = str(error)
    except Exception as error:
        traceback.print_exc()
        record.error = repr(error)
    record.seconds = round(time.monotonic() - started, 1)
    results.save(record, run.out)
    print(f"  {record.error or 'done'} after {record.seconds:.0f} s", file=sys.stderr)
    return record.error is None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    for name, what in PEERS.items():
        parser.add_argument(f"--{name}", type=_existing, metavar="PATH", help=what)
    add = parser.add_argument
    add("--only", type=_rows, action="extend", metavar="ROW,...", help=f"of {', '.join(ROWS)}")
    add("--model", action="append", help="135M, 360M, a hub id or a folder; repeatable (default: both sizes)")
    add("--rounds", type=_positive, help="instead of each row's own number")
    add("--quick", action="store_true", help="only show that the rows work")
    add("--vllm-args", default="", metavar="TEXT", help="more arguments for the serving rows' vLLM")
    add("--out", type=Path, default=Path("build/bench"), help="rows already there stay in the table")
    add("--table", action="store_true", help="measure nothing, and print what --out holds")
    return parser


def _existing(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"there is no {path}")
    return path


def _rows(text: str) -> list[str]:
    rows = [row.strip() for row in text.split(",")]
    if unknown := [row for row in rows if row not in ROWS]:
        raise argparse.ArgumentTypeError(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    return rows


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TercetError as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
