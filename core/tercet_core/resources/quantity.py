"""Kubernetes quantities such as `100m` and `512Mi`. They stay strings, so that pods repeat them as given."""

import math
import string
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from tercet_core.resources.base import StringFormat

_UNITS: dict[str, int] = {
    "": 1,
    **{unit: 1000**power for power, unit in enumerate(("k", "M", "G", "T", "P", "E"), 1)},
    **{unit: 1024**power for power, unit in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), 1)},
}
_BYTE_UNIT = "[kMGTPE]|[KMGTPE]i"


@dataclass(frozen=True)
class _IntOrString:
    """Annotates a field that takes an integer of at least `minimum`, or a string of a given format."""

    text: StringFormat
    minimum: int

    def check(self, value: object) -> object:
        if isinstance(value, str):
            return self.text.check(value)
        if type(value) is int and self.minimum <= value < 2**63:
            return value
        if isinstance(value, float) and value > 0:
            raise ValueError(f'Kubernetes takes a fraction here only in quotes; write "{value}"')
        raise ValueError(f"is not valid; {self.text.advice}")

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self.check)

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = self.text.__get_pydantic_json_schema__(core, handler)
        del schema["type"]
        return schema | {"x-kubernetes-int-or-string": True, "minimum": self.minimum}


_QUANTITY = StringFormat(
    rf"([0-9]+(\.[0-9]*)?|\.[0-9]+)(m|{_BYTE_UNIT}|[eE][-+]?[0-9]{{1,2}})?",
    32,
    "write it like 2, 500m or 4Gi",
)
_SIZE = StringFormat(
    rf"([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)({_BYTE_UNIT})?",
    32,
    "write a size above 0, like 512Mi or 2Gi",
)

Quantity = Annotated[int | str, _IntOrString(_QUANTITY, minimum=0)]
Size = Annotated[int | str, _IntOrString(_SIZE, minimum=1)]
"""A number of bytes. It lacks the unit `m`: `512m` is half a byte, and always a typo for `512Mi`."""


def to_bytes(size: int | str) -> int:
    """The value of a `Size`, rounded up as Kubernetes does."""
    number = str(size).rstrip(string.ascii_letters)
    return math.ceil(Fraction(number) * _UNITS[str(size).removeprefix(number)])
