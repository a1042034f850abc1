"""Parses a trace's column of timestamps, as numbers or as dates. Only the gaps between them matter."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from dateutil import parser

from tercet.common.traces.rows import TraceRow

_DATE = re.compile(
    r"(?<![\d:./+-])(?<!:\d\d:\d\d,)"  # Not within a number or a time, nor after a time's decimal comma.
    r"(\d{4}|\d\d?)([-./] ?| )(\d\d?|[A-Za-z]{3,9})\2(?!(?<= )\d\d?:)(\d{4}|\d\d?)(?!\d)"
)
"""Three fields with the same separator. In "13 May 10:00", the hour is no third field."""
_NAMES = parser.parserinfo()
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
_USUAL_ORDERS, _UNUSUAL_ORDERS = ("dmy", "mdy"), ("ydm", "ymd")
_IMPLAUSIBLE = 3
"""Days that are read as years make a trace more than this many times as long."""
_YEAR_FIRST = "write the year first, like 2024-05-10 09:30:00.25"


class _DateReading(NamedTuple):
    """One way to read a date. `error` is given if it changes the gaps."""

    order: str
    is_usual: bool
    error: str
    years: tuple[int, int] = (2000, 2000)
    """For a date that has no year: that of January to June, and that of July to December."""


_READINGS = (
    *(_DateReading(it, True, "where either the day or the month could come first") for it in _USUAL_ORDERS),
    *(_DateReading(it, False, "where either the day or the year could come first") for it in _UNUSUAL_ORDERS),
    *(_DateReading(it, False, "which has no year", (2001, 2001)) for it in _USUAL_ORDERS),  # No leap day.
    *(_DateReading(it, False, "which has no year", (2004, 2003)) for it in _USUAL_ORDERS),  # Over New Year.
)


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
    """Reads a column of dates as seconds, with the day first or the month first, whichever fits every row.

    Any other reading that fits every row must give the same gaps, unless it is both unusual and implausible.
    """
    columns: list[tuple[Any, ...]] = list(zip(*map(_read_date, rows), strict=True))
    usual = columns[: len(_USUAL_ORDERS)]
    if (times := next((column for column in usual if None not in column), None)) is None:
        earlier, later = sorted(rows[column.index(None)] for column in usual)
        problem = f"but line {earlier.line} has day and month the other way round"
        raise TimestampError(later, f"{problem}; {_YEAR_FIRST}")
    longest = _IMPLAUSIBLE * (max(times) - min(times))
    for reading, other in zip(_READINGS, columns, strict=True):
        if other == times or None in other or (not reading.is_usual and max(other) - min(other) > longest):
            continue
        for row, this, that in zip(rows, times, other, strict=True):
            if abs((this - that) - (times[0] - other[0])) > 1:
                raise TimestampError(row if this != that else rows[0], f"{reading.error}; {_YEAR_FIRST}")
    return list(times)


def _read_date(row: TraceRow) -> list[float | None]:
    """The row's time in seconds for each of `_READINGS`. None where that reading is no date."""
    text = row.time
    with suppress(ValueError, OverflowError):
        if not re.search(r"\d:\d\d", text):
            raise ValueError(text)
        with suppress(ValueError):  # Azure's traces have millions of ISO dates, and the rest is far slower.
            return [_seconds(datetime.fromisoformat(text))] * len(_READINGS)
        if date := _DATE.search(text):
            clock, fields = _parse(text.replace(date[0], "2000-01-01")), date.group(1, 3, 4)
            times = {it: _in_order(it, fields, clock) for it in _USUAL_ORDERS + _UNUSUAL_ORDERS}
            if any(times[it] is not None for it in _USUAL_ORDERS):
                return [times[it.order] for it in _READINGS]
        elif any(map(_NAMES.month, re.findall("[A-Za-z]+", text))):
            if (moment := _parse(text)) == _parse(text, 2004):  # The text has a year.
                return [_seconds(moment)] * len(_READINGS)
            return [_in_year(moment, it.years[moment.month > 6]) for it in _READINGS]
    raise TimestampError(row, f"which is not a date with a time; {_YEAR_FIRST}")


def _in_year(moment: datetime, year: int) -> float | None:
    with suppress(ValueError):
        return _seconds(moment.replace(year))
    return None


def _in_order(order: str, fields: Sequence[str], clock: datetime) -> float | None:
    order = "ymd" if len(fields[0]) == 4 else order
    year, month, day = (fields[order.index(letter)] for letter in "ymd")
    with suppress(ValueError, OverflowError):
        full_year = int(year) + 2000 * (len(year) == 2)
        if len(year) > 1:
            return _seconds(clock.replace(full_year, _NAMES.month(month) or int(month), int(day)))
    return None


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse(text: str, year: int = 2000) -> datetime:
    """Raises ValueError if the month or the day is missing. A zone that is only named counts as UTC."""
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    defaults = datetime(year, 1, 1), datetime(year, 3, 2)
    one, other = (parser.parse(text, default=it, tzinfos=lambda _, offset: offset or 0) for it in defaults)
    if one != other:
        raise ValueError(text)
    return one
