"""Lengths of time such as `20ms` and `1m30s`, in the units that Kubernetes uses."""

import re
from typing import Annotated

from tercet_core.resources.base import StringFormat

_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_UNIT = "(ms|s|m|h)"
_ABOVE_ZERO = r"([1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*)"
_FORM = f"{_ABOVE_ZERO}{_UNIT}([0-9]{{1,6}}{_UNIT})*"

Duration = Annotated[str, StringFormat(_FORM, 32, "write a time above 0, like 20ms, 2s or 1m30s")]


def to_seconds(duration: str) -> float:
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(f"([0-9.]+){_UNIT}", duration))
