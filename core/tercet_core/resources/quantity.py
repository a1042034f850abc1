"""Kubernetes quantities such as `512Mi`, and times such as `1m30s`. They stay strings, for pods to repeat."""

import math
import re
import string
from fractions import Fraction
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

from tercet_core.resources.base import StringFormat

_UNITS: dict[str, int] = {
    "": 1,
    **{unit: 1000**power for power, unit in enumerate(("k", "M", "G", "T", "P", "E"), 1)},
    **{unit: 1024**power for power, unit in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), 1)},
}
_BYTE_UNIT = "[kMGTPE]|[KMGTPE]i"
_QUANTITY = rf"([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|{_BYTE_UNIT}|[eE][-+]?[0-9]{{1,2}})?"
_SIZE = rf"([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)({_BYTE_UNIT})?"
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_TIME_UNIT = "(ms|s|m|h)"
_ABOVE_ZERO = r"([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)"
_DURATION = f"{_ABOVE_ZERO}{_TIME_UNIT}([0-9]{{1,6}}{_TIME_UNIT})*"


def _int_or_string(pattern: str, minimum: int, advice: str) -> tuple[PlainValidator, WithJsonSchema]:
    """Annotates a field that takes an integer of at least `minimum`, or a string that matches `pattern`."""
    text = StringFormat(pattern, 32, advice)

    def check(value: object) -> object:
        if isinstance(value, str):
            return text.check(value)
        if type(value) is int and minimum <= value < 2**63:
            return value
        if isinstance(value, float) and value > 0:
            raise ValueError(f'Kubernetes takes a fraction here only in quotes; write "{value}"')
        raise ValueError(f"is not valid; {advice}")

    schema = {**text.keywords(), "x-kubernetes-int-or-string": True, "minimum": minimum}
    return PlainValidator(check), WithJsonSchema(schema)


Quantity = Annotated[int | str, *_int_or_string(_QUANTITY, 0, "write it like 2, 500m or 4Gi")]
Size = Annotated[int | str, *_int_or_string(_SIZE, 1, "write a size above 0, like 512Mi or 2Gi")]
"""A number of bytes. It lacks the unit `m`: `512m` is half a byte, and always a typo for `512Mi`."""
Duration = Annotated[str, StringFormat(_DURATION, 32, "write a time above 0, like 20ms, 2s or 1m30s")]


def to_bytes(size: int | str) -> int:
    """The value of a `Size`, rounded up as Kubernetes does."""
    number = str(size).rstrip(string.ascii_letters)
    return math.ceil(Fraction(number) * _UNITS[str(size).removeprefix(number)])


def to_seconds(time: str) -> float:
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(f"([0-9.]+){_TIME_UNIT}", time))
