"""A trace's timestamps, however they are spelt. Only the time between them matters."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser

from tercet.common.traces.rows import TraceRow

_YEAR_LAST = re.compile(r"(\d\d?)([-./])(\d\d?)\2(\d{4}|\d\d)\b(.*\d:\d\d.*)")
_WITH_YEAR = re.compile(r"(?=.*\d:\d\d)(\d{4}[-./]|.*[A-Za-z]{3}[-., ])")
_EXPONENT = r"[eE](?:-\d\d?|\+?0?[0-8])|(?<=\d{12})[eE]\+?[01]?\d"
"""A large one needs many decimals. A spreadsheet saves a time since 1970 as 1.7E+12, without the gaps."""
_NUMBERS = {
    mark: re.compile(
        rf"(\d{{1,19}}|[1-9]\d{{0,2}}(?:[{other}'’\s]\d{{3}}){{1,6}})(?:[{mark}](\d{{0,20}}))?({_EXPONENT})?"
    )
    for mark, other in (".,", ",.")
}
"""By decimal mark."""
_YEAR_FIRST = "write the year first, like 2024-05-10 09:30:00.25"


class Moment(NamedTuple):
    """Seconds under each order of day and month. None: that order gives no date."""

    day_first: float | None
    month_first: float | None
    row: TraceRow


class TimestampError(ValueError):
    """A timestamp that cannot be read, or that has two meanings."""

    def __init__(self, row: TraceRow, problem: str) -> None:
        super().__init__(f"is {row.time[:40]!r}, {problem}")
        self.line = row.line


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBERS.values())


def read_numbers(rows: Sequence[TraceRow], *, prefers_point: bool) -> list[float]:
    """By the one decimal mark that suits them all. If both do, they must agree unless `prefers_point`."""
    readings, misfits = [], []
    for pattern in _NUMBERS.values():
        numbers = []
        for row in rows:
            if not (match := pattern.fullmatch(row.time)):
                misfits.append(row)
                break
            whole, fraction, exponent = match.groups("")
            numbers.append(float(f"{whole if whole.isdecimal() else _digits(whole)}.{fraction}{exponent}"))
        else:
            if prefers_point:
                return numbers
            readings.append(numbers)
    if not readings:
        row = max(misfits, key=lambda it: it.line)
        if is_number(row.time):
            raise TimestampError(row, "but the rows before it have another decimal mark")
        raise TimestampError(row, "which is not a number from 0 with all its digits")
    for row, this, that in zip(rows, readings[0], readings[-1], strict=True):
        if this != that:
            raise TimestampError(
                row, "which may or may not have decimals; save the file with commas between its cells"
            )
    return readings[0]


def read_dates(rows: Sequence[TraceRow]) -> list[float]:
    """Seconds, by the one order of day and month that suits them all. If both do, their gaps must agree."""
    moments = list(map(_moment, rows))
    orders = [it.day_first for it in moments], [it.month_first for it in moments]
    readings = [[it for it in order if it is not None] for order in orders if None not in order]
    if not readings:
        earlier, later = sorted(next(it.row for it in moments if it[order] is None) for order in (0, 1))
        problem = f"but line {earlier.line} has day and month the other way round"
        raise TimestampError(later, f"{problem}; {_YEAR_FIRST}")
    one, other = readings[0], readings[-1]
    for moment, this, that in zip(moments, one, other, strict=True):
        if abs((this - that) - (one[0] - other[0])) > 1:
            unclear = moment if moment.day_first != moment.month_first else moments[0]
            raise TimestampError(
                unclear.row, f"where either the day or the month could come first; {_YEAR_FIRST}"
            )
    return one


def _digits(text: str) -> str:
    return "".join(filter(str.isdecimal, text))


def _moment(row: TraceRow) -> Moment:
    if match := _YEAR_LAST.fullmatch(row.time):
        first, _, second, year, clock = match.groups()
        year = year if len(year) == 4 else f"20{year}"
        orders = ((second, first), (first, second))
        day_first, month_first = (_seconds(f"{year}-{m:0>2}-{d:0>2}{clock}") for m, d in orders)
    else:
        day_first = month_first = _seconds(row.time)
    if day_first is None and month_first is None:
        raise TimestampError(row, f"which is not a date with a time; {_YEAR_FIRST}")
    return Moment(day_first, month_first, row)


def _seconds(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(text if ":" in text else "")
        except ValueError:
            if not _WITH_YEAR.match(text):
                return None
            moment = _parsed(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _parsed(text: str) -> datetime:
    """The library would take a day that is missing or swapped. A zone that is only named counts as UTC."""
    if match := re.match(r"(\d{4})[-./](\d\d?)[-./](\d\d?)", text):
        datetime(*map(int, match.groups()))  # type: ignore[arg-type]
    one, other = (
        parser.parse(text, default=datetime(2000, n, n), tzinfos=lambda _, offset: offset or 0)
        for n in (1, 2)
    )
    if one != other:
        raise ValueError(text)
    return one
