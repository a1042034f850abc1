"""Reads a trace file into a `TrafficTrace`, with notes on how it was read."""

import csv
import io
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tercet.common.arguments import Arguments, UsageError
from tercet.common.traces import units
from tercet.common.traces.rows import BURSTGPT, EXPECTED, TraceFormat, TraceLines, TraceRow, parse_rows
from tercet.common.traces.timestamps import TimestampError, is_number, read_dates, read_numbers
from tercet.common.traces.trace import BLOCK_TOKENS, TraceEntry, TrafficTrace, describe_span

MAX_REQUESTS = 1_000_000


def load_trace(arguments: Arguments, limit: int | None) -> TrafficTrace:
    """Reads `--trace`, and prints its warnings at once: in the wrong unit it can take days to replay."""
    unit, block_tokens = arguments["time_unit"], arguments["block_tokens"]
    trace = read_trace(arguments["trace"], limit, time_unit=unit, block_tokens=block_tokens)
    for warning in trace.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return trace


def read_trace(
    path: Path, limit: int | None = None, *, time_unit: str | None = None, block_tokens: int | None = None
) -> TrafficTrace:
    """Reads the `limit` earliest requests. The format, and any unit not given, are inferred from the file."""
    schema, delimiter, rows, late_error = _read_rows(path, limit)
    if not limit and len(rows) > MAX_REQUESTS:
        raise UsageError(f"{path} has more than {MAX_REQUESTS:,} requests; take fewer with --requests")
    if not rows:
        raise UsageError(f"{path} has no requests; {EXPECTED}")
    try:
        blocks = units.InferredBlockSize(block_tokens) if block_tokens else units.infer_block_tokens(rows)
        conforms = blocks.tokens == BLOCK_TOKENS
        arrivals, times = _arrivals(rows, schema, delimiter, time_unit, conforms=conforms)
    except TimestampError as error:
        raise UsageError(f"{path}:{error.line}: {schema.fields[0]} {error}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None

    timed = sorted(zip(arrivals, rows, strict=True), key=lambda it: it[0])
    served = [it for it in timed if it[1].output_tokens] if schema is BURSTGPT else timed
    if not served:
        raise UsageError(f"{path} has only failed requests, with 0 response tokens")
    trace = TrafficTrace(list(_entries(served[:limit])), blocks.tokens)
    notes = [_describe(trace, schema, times)]
    if len(served) > len(trace.entries):
        total = f"over {MAX_REQUESTS:,}" if len(rows) > MAX_REQUESTS else f"{len(served):,}"
        notes += [f"only the first {limit:,} of its {total} requests are used; change that with --requests"]
    if failed := len(timed) - len(served):
        notes += [f"its failed requests, {failed:,} with 0 response tokens, are left out"]
    warnings = [times and times.warning, blocks.warning]
    warnings += [late_error and f"the trace is read only as far as {late_error}"]
    return replace(trace, notes=tuple(notes), warnings=tuple(filter(None, warnings)))


def _read_rows(path: Path, limit: int | None) -> tuple[TraceFormat, str, list[TraceRow], str]:
    """Reads all rows, since they may be in any order. An error after `limit` rows is returned as text."""
    rows: list[TraceRow] = []
    late_error = ""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            lines = TraceLines(io.TextIOWrapper(raw, encoding, errors="replace"))
            try:
                schema, delimiter, parsed = parse_rows(lines)
                rows.extend(islice(parsed, MAX_REQUESTS + 1))
            except (ValueError, csv.Error) as error:
                late_error = f"{path}:{max(lines.number, 1)}: {error}"
                if not limit or len(rows) < limit:
                    raise UsageError(late_error) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return schema, delimiter, rows, late_error


def _arrivals(
    rows: Sequence[TraceRow], schema: TraceFormat, delimiter: str, unit: str | None, *, conforms: bool
) -> tuple[list[float], units.InferredTimeUnit | None]:
    """Each row's time in seconds, and the unit of the timestamps unless they are dates."""
    if not is_number(rows[0].time) and (":" in rows[0].time or not schema.time_unit):
        return read_dates(rows), None
    numbers = read_numbers(rows, prefers_point=delimiter == ",")
    if unit:
        times = units.InferredTimeUnit(unit)
    elif published := schema.time_unit or units.unit_since_1970(numbers):
        conforms = conforms and all(number.is_integer() for number in numbers)
        times = units.infer_time_unit(numbers, published, conforms=conforms)
    else:  # A spreadsheet saves a date as a number of days.
        problem = "which is not a date with a time; if it counts seconds or less, give --time-unit"
        raise TimestampError(rows[0], problem)
    return [number / units.UNITS_A_SECOND[times.unit] for number in numbers], times


def _entries(timed: Sequence[tuple[float, TraceRow]]) -> Iterator[TraceEntry]:
    """Makes the entries, renaming blocks so that each name identifies a whole prefix.

    Some traces hash each block alone, so an id can recur after different blocks, where it is no cache hit.
    """
    parents: dict[int, int | None] = {}
    for arrival, row in timed:
        names: list[int] = []
        for block in row.blocks:
            parent = names[-1] if names else None
            is_first_use = parents.setdefault(block, parent) == parent
            names.append(block if is_first_use else hash((len(names), parent or 0, block)))
        prompt, output = max(1, row.prompt_tokens), max(1, row.output_tokens)
        yield TraceEntry(arrival - timed[0][0], prompt, output, tuple(names))


def _describe(trace: TrafficTrace, schema: TraceFormat, times: units.InferredTimeUnit | None) -> str:
    unit = "dates"
    if times:
        unit = f"timestamps in {units.UNIT_NAMES[times.unit]}{' since 1970' * times.since_1970}"
    span = describe_span(len(trace.entries), trace.entries[-1].arrival)
    if not any(entry.blocks for entry in trace.entries):
        return f"the trace was read as {schema.name}, with {unit}: {span}; it names no shared prefixes"
    return (
        f"the trace was read as {schema.name}, with {unit} and blocks of {trace.block_tokens:,} tokens: "
        f"{span}; {trace.shared_share:.0%} of prompt tokens repeat an earlier prefix"
    )
