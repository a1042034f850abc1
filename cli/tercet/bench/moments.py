"""A trace's timestamps, however they are spelt. Only the time between them matters."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser

_YEAR_LAST = re.compile(r"(\d\d?)([-./])(\d\d?)\2(\d{4}|\d\d)\b(.*\d:\d\d.*)")
_WITH_YEAR = re.compile(r"(?=.*\d:\d\d)(\d{4}[-./]|.*[A-Za-z]{3}[-., ])")
_SINCE_1970 = re.compile(r"(\d{10})(\d{3}|\d{6}|\d{9})?(?:[.,](\d+))?")


class Moment(NamedTuple):
    """Seconds under each order of day and month. None: that order gives no date."""

    day_first: float | None
    month_first: float | None
    text: str
    line: int


class UnclearError(ValueError):
    def __init__(self, moment: Moment, fault: str) -> None:
        advice = "write the year first, like 2024-05-10 09:30:00.25"
        super().__init__(f"TIMESTAMP is {moment.text[:40]!r}, {fault}; {advice}")
        self.line = moment.line


def read_moment(text: str, line: int) -> Moment:
    if match := _YEAR_LAST.fullmatch(text):
        first, _, second, year, clock = match.groups()
        year = year if len(year) == 4 else f"20{year}"
        orders = ((second, first), (first, second))
        day_first, month_first = (_seconds(f"{year}-{m:0>2}-{d:0>2}{clock}") for m, d in orders)
    else:
        day_first = month_first = _seconds(text)
    moment = Moment(day_first, month_first, text, line)
    if day_first is None and month_first is None:
        raise UnclearError(moment, "which is not a date with a time")
    return moment


def settle(moments: Sequence[Moment]) -> list[float]:
    """By the one order that suits them all. If both do, they must give the same gaps."""
    orders = [it.day_first for it in moments], [it.month_first for it in moments]
    readings = [[it for it in order if it is not None] for order in orders if None not in order]
    if not readings:
        firsts = (next(it for it in moments if it[order] is None) for order in (0, 1))
        earlier, later = sorted(firsts, key=lambda it: it.line)
        raise UnclearError(later, f"but line {earlier.line} has day and month the other way round")
    one, other = readings[0], readings[-1]
    for moment, this, that in zip(moments, one, other, strict=True):
        if abs((this - that) - (one[0] - other[0])) > 1:
            unclear = moment if moment.day_first != moment.month_first else moments[0]
            raise UnclearError(unclear, "where either the day or the month could come first")
    return one


def _seconds(text: str) -> float | None:
    if match := _SINCE_1970.fullmatch(text):
        return float(f"{match[1]}.{match[2] or ''}{match[3] or ''}")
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
