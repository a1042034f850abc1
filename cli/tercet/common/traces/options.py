"""The command-line options for reading a trace. Every start of `tercet` imports this."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option


class TimeUnit(StrEnum):
    """The unit of a trace's timestamps."""

    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


TraceOption = Annotated[
    Path | None, Option(metavar="FILE", help="Azure's or BurstGPT's CSV, or Mooncake's JSON Lines.")
]
TimeUnitOption = Annotated[
    TimeUnit | None, Option(help="The unit of a trace's timestamps. Default: from the trace.")
]
BlockTokensOption = Annotated[
    int | None,
    Option(
        metavar="N", min=1, max=10_000_000, help="The tokens for each of hash_ids. Default: from the trace."
    ),
]
