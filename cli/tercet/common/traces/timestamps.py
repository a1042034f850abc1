"""Parses a trace's column of timestamps, as numbers or as dates. Only the gaps between them matter."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser

from tercet.common.traces.rows import TraceRow

_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([-./])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_SHORT_YEAR = re.compile(r"(?<![\d:./-])(\d\d)([-./ ])(\d\d?|[A-Za-z]+)\2\d\d(?!\d)")
_UNAMBIGUOUS = re.compile(r"(?=.*\d:\d\d)(\d{4}[-./]|.*\d{4}-\d\d-|.*[A-Za-z]{3}[-., ])")
"""A time, with a date that starts with the year or names the month. dateutil guesses the order of others."""
_NOT_DIGIT = re.compile(r"\D")
_EXPONENT = r"[eE](?:-\d\d?|\+?0?[0-8])|(?<=\d{12})[eE]\+?[01]?\d"
"""A large exponent is accepted only with all its digits: a spreadsheet's 1.7E+12 has lost the gaps."""
_NUMBERS = {
    mark: re.compile(
        rf"(\d{{1,19}}|[1-9]\d{{0,2}}(?:[{other}'’\s]\d{{3}}){{1,6}})(?:[{mark}](\d{{0,20}}))?({_EXPONENT})?"
    )
    for mark, other in (".,", ",.")
}
"""The pattern of a number, for each decimal mark."""
_LEAP_DAY = datetime(2000, 2, 29, tzinfo=UTC).timestamp()
_YEAR_FIRST = "write the year first, like 2024-05-10 09:30:00.25"


class TimestampError(ValueError):
    """A timestamp that cannot be read, or that has two meanings."""

    def __init__(self, row: TraceRow, problem: str) -> None:
        super().__init__(f"is {row.time[:40]!r}, {problem}")
        self.line = row.line


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBERS.values())


def read_numbers(rows: Sequence[TraceRow], *, prefers_point: bool) -> list[float]:
    """Reads a column with the decimal mark that fits every row. If both fit and disagree, that is an error.

    With `prefers_point`, the point wins instead.
    """
    readings, misfits = [], []
    for pattern in _NUMBERS.values():
        numbers = []
        for row in rows:
            if not (match := pattern.fullmatch(row.time)):
                misfits.append(row)
                break
            whole, fraction, exponent = match.groups("")
            numbers.append(float(f"{_NOT_DIGIT.sub('', whole)}.{fraction}{exponent}"))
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
            problem = "which may or may not have decimals; save the file with commas between its cells"
            raise TimestampError(row, problem)
    return readings[0]


def read_dates(rows: Sequence[TraceRow]) -> list[float]:
    """Reads a column of dates as seconds, in the order of day and month that fits every row.

    If both orders fit, they must give the same gaps between the rows.
    """
    pairs = [_read_both_orders(row) for row in rows]
    columns = list(zip(*pairs, strict=True))
    readings = [[it for it in column if it is not None] for column in columns if None not in column]
    if not readings:
        earlier, later = sorted(rows[column.index(None)] for column in columns)
        problem = f"but line {earlier.line} has day and month the other way round"
        raise TimestampError(later, f"{problem}; {_YEAR_FIRST}")
    one, other = readings[0], readings[-1]
    # A short year is read as the last field. If it is really the first, the next day seems a year later,
    # while the first field hardly changes.
    if max(one) - min(one) > 300 * 86_400:
        first_fields = {date[1] for row in rows if (date := _SHORT_YEAR.search(row.time))}
        if 1 <= len(first_fields) <= 3:
            raise TimestampError(rows[0], f"where either the day or the year could come first; {_YEAR_FIRST}")
    # A date with no year is read as one of 2000. That is wrong across a new year, and perhaps a leap day.
    if min(one) < _LEAP_DAY < max(one) and not all("2000" in row.time for row in rows):
        raise TimestampError(rows[0], f"which has no year; {_YEAR_FIRST}")
    for row, this, that in zip(rows, one, other, strict=True):
        if abs((this - that) - (one[0] - other[0])) > 1:
            problem = f"where either the day or the month could come first; {_YEAR_FIRST}"
            raise TimestampError(row if this != that else rows[0], problem)
    return one


def _read_both_orders(row: TraceRow) -> tuple[float | None, float | None]:
    """The row's time in seconds with the day first and with the month first. None where that is no date."""
    if date := _YEAR_LAST.search(row.time):
        first, _, second, year = date.groups()
        year = year if len(year) == 4 else f"20{year}"
        day_first = _seconds(row.time.replace(date[0], f"{year}-{second:0>2}-{first:0>2}"))
        month_first = _seconds(row.time.replace(date[0], f"{year}-{first:0>2}-{second:0>2}"))
    else:
        day_first = month_first = _seconds(row.time)
    if day_first is None and month_first is None:
        raise TimestampError(row, f"which is not a date with a time; {_YEAR_FIRST}")
    return day_first, month_first


def _seconds(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        date = _parse(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() if ":" in text else None
    return None


def _parse(text: str) -> datetime:
    """Raises ValueError where dateutil would guess. A zone that is only named counts as UTC."""
    with suppress(ValueError):  # Azure's traces have millions of ISO dates, and dateutil is far slower.
        return datetime.fromisoformat(text)
    one, other = (
        parser.parse(text, default=datetime(2000, n, n), tzinfos=lambda _, offset: offset or 0)
        for n in (1, 2)
    )
    numeric = re.search(r"(?<![\d.,])\d{4}[-./](\d\d?)[-./]", text)
    swapped = numeric and int(numeric[1]) != one.month
    if one != other or swapped or not _UNAMBIGUOUS.match(text):
        raise ValueError(text)
    return one
