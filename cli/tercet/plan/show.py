"""How the planner's commands print."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

VENDOR_MARK = "modelled from vendor figures"

Json = dict[str, Any]


def as_json(result: Json) -> str:
    return json.dumps({"format_version": 1, **result}, indent=2, allow_nan=False)


def figure(value: object) -> str:
    """A fraction gets three digits or so, and what is not known a dash."""
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def print_table(columns: Mapping[str, str], rows: Sequence[Json]) -> None:
    """`columns` has each heading's key in the rows."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for heading, key in columns.items():
        table.add_column(heading, justify="left" if isinstance(rows[0][key], str) else "right")
    for row in rows:
        table.add_row(*(figure(row[key]) for key in columns.values()))
    # Wider than any table: a line that wraps is better than a figure that is cut.
    console = Console(width=1000, markup=False, highlight=False, emoji=False)
    with console.capture() as text:
        console.print(table)
    print("", *(line.rstrip() for line in text.get().splitlines()), "", sep="\n")


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {note}")


def dollars_per_million(dollars_per_hour: float | None, tokens_per_second: float) -> float | None:
    return dollars_per_hour and dollars_per_hour / 3600 / tokens_per_second * 1e6
