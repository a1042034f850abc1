"""Prints the planner's tables, notes and JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tercet.common.tables import format_table

VENDOR_MARK = "modelled from vendor figures"

Json = dict[str, Any]


def as_json(result: Json) -> str:
    return json.dumps({"format_version": 1, **result}, indent=2, allow_nan=False)


def figure(value: object) -> str:
    """Formats a table cell: about three digits for a float, and a dash for None."""
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def print_table(columns: Mapping[str, str], rows: Sequence[Json]) -> None:
    """`columns` maps each heading to its key in the rows."""
    texts = [heading for heading, key in columns.items() if isinstance(rows[0][key], str)]
    cells = [[figure(row[key]) for key in columns.values()] for row in rows]
    print("", format_table(list(columns), cells, left=texts), "", sep="\n")


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {note}")


def dollars_per_million(dollars_per_hour: float | None, tokens_per_second: float) -> float | None:
    return dollars_per_hour and dollars_per_hour / 3600 / tokens_per_second * 1e6
