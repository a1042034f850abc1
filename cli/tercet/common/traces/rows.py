"""Parses the rows of Azure's and BurstGPT's CSV and of Mooncake's JSON Lines, as people save them."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

MAX_LINE_CHARACTERS = 1 << 20
MAX_TOKENS = 10_000_000
_HEADER_LINES = 20
_COMMENT = re.compile(r"```|#(?!(N/A|[A-Z/0]+[!?]|#{3,})[,;\t|])")
"""Matches a comment, but not a row that starts with a spreadsheet error such as #REF!."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’\s]\d{3})+")


class TraceFormat(NamedTuple):
    """A published trace format."""

    name: str
    fields: tuple[str, str, str]
    """The names of a request's time, prompt length and output length."""
    time_unit: str | None
    """The unit of its timestamps as published. None: they are dates."""


AZURE = TraceFormat("Azure's CSV", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), None)
BURSTGPT = TraceFormat("BurstGPT's CSV", ("Timestamp", "Request tokens", "Response tokens"), "s")
MOONCAKE = TraceFormat("Mooncake's JSON Lines", ("timestamp", "input_length", "output_length"), "ms")
EXPECTED = (
    f"expected a CSV header with {', '.join(AZURE.fields)} or with {', '.join(BURSTGPT.fields)}, "
    f"or JSON Lines with {', '.join(MOONCAKE.fields)}"
)


class TraceRow(NamedTuple):
    """One request as the file gives it. The time stays text, since its meaning depends on all rows."""

    line: int
    time: str
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()


class TraceLines:
    """A file's lines without blanks and comments. `number` is the number of the last line read."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_LINE_CHARACTERS + 1):
            self.number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"the line is longer than {MAX_LINE_CHARACTERS:,} characters")
            if (text := line.strip(" \r\n\ufeff\x1a")).strip(',;"\t ') and not _COMMENT.match(text):
                yield text


def parse_rows(source: TraceLines) -> tuple[TraceFormat, str, Iterator[TraceRow]]:
    """The format, the character between its fields, and the rows. A bad line raises ValueError."""
    lines = iter(source)
    for line in islice(lines, _HEADER_LINES):
        if line.startswith("{"):
            return MOONCAKE, ",", (_json_row(text, source.number) for text in chain([line], lines))
        for delimiter in ",;\t|":
            names = list(map(_column_key, _cells(line, delimiter)))
            lacking = {it: [f for f in it.fields if _column_key(f) not in names] for it in (AZURE, BURSTGPT)}
            nearest = min(lacking, key=lambda it: len(lacking[it]))
            if len(lacking[nearest]) == 1:
                raise ValueError(f"the header lacks the column {lacking[nearest][0]}")
            if not lacking[nearest]:
                return nearest, delimiter, _csv_rows(source, delimiter, names, nearest.fields)
    raise ValueError(f"no trace starts by this line; {EXPECTED}")


def _column_key(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _cells(line: str, delimiter: str) -> list[str]:
    """Reads one line alone, so that a stray quote cannot hide the rows after it."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _csv_rows(
    lines: TraceLines, delimiter: str, names: list[str], fields: tuple[str, str, str]
) -> Iterator[TraceRow]:
    places = [names.index(_column_key(field)) for field in fields]
    in_quotes = False
    for line in lines:
        row = _cells(line + "\n", delimiter)
        if in_quotes and len(row) <= max(places):  # The rest of a quoted cell that has line breaks.
            in_quotes = not line.count('"') % 2
            continue
        cells, in_quotes = [cell.strip() for cell in row], row[-1].endswith("\n")
        if len(cells) <= max(places) or any(cells[len(names) :]):
            raise ValueError(f"the row has {len(cells)} cells, but the header has {len(names)}")
        time, prompt, output = (cells[place] for place in places)
        if time.lower() != "timestamp":  # Files that were joined repeat the header.
            yield TraceRow(lines.number, time, _tokens(prompt, fields[1]), _tokens(output, fields[2]))


def _json_row(line: str, number: int) -> TraceRow:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object; each request must be one, on a line of its own")
    if missing := [name for name in MOONCAKE.fields if name not in fields]:
        raise ValueError(f"{missing[0]} is missing")
    time, prompt, output = (fields[name] for name in MOONCAKE.fields)
    hashes = fields.get("hash_ids") or []
    blocks = [it if type(it) is int else _to_int(it) for it in hashes] if isinstance(hashes, list) else [None]
    if None in blocks:
        raise ValueError("hash_ids must be a list of whole numbers")
    text = f"{time:.9f}" if isinstance(time, float) else str(time).strip()
    lengths = _tokens(prompt, MOONCAKE.fields[1]), _tokens(output, MOONCAKE.fields[2])
    return TraceRow(number, text, *lengths, tuple(block for block in blocks if block is not None))


def _tokens(value: object, name: str) -> int:
    count = _to_int(value)
    if count is None or not 0 <= count <= MAX_TOKENS:
        raise ValueError(f"{name} is {str(value)[:40]!r}; write a whole number from 0 to {MAX_TOKENS:,}")
    return count


def _to_int(value: object) -> int | None:
    """Parses a whole number, or returns None. Counts have no fraction, so 1.234 in a cell means 1234."""
    text = re.sub(r"\D", "", value) if isinstance(value, str) and _GROUPED.fullmatch(value) else str(value)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    if text.isdecimal():  # A 64-bit hash has more digits than a float.
        return int(text)
    return int(number) if number.is_integer() else None
