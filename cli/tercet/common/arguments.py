"""Parses the numbers, durations and SLOs in commands' arguments."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tercet_core.errors import TercetError
from tercet_core.resources.quantity import Duration, to_seconds

Arguments = Mapping[str, Any]


class UsageError(TercetError):
    """The arguments, or a file that they name, cannot be used."""

    exit_code = 2


@dataclass(frozen=True)
class LatencySlo:
    """The limits on a request's time to first token (TTFT) and time per output token (TPOT), in seconds."""

    ttft: float
    tpot: float


def read_slo(arguments: Arguments) -> LatencySlo:
    return LatencySlo(parse_seconds("--ttft", arguments["ttft"]), parse_seconds("--tpot", arguments["tpot"]))


def parse_number(flag: str, text: str, *, most: int) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-6 <= number <= most:
        raise UsageError(f"{flag}: {text!r} is not a number from 0.000001 to {most}")
    return number


def parse_seconds(flag: str, text: str, *, may_be_zero: bool = False) -> float:
    if may_be_zero and text in ("0", "0s", "0ms"):
        return 0.0
    try:
        return to_seconds(TypeAdapter(Duration).validate_python(text))
    except ValidationError:
        raise UsageError(f"{flag}: {text!r} is not a time above 0, like 20ms, 2s or 1m30s") from None
