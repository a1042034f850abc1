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
    Path | None, Option(metavar="FILE", help="A trace: Azure or BurstGPT CSV, or Mooncake JSON Lines.")
]
TimeUnitOption = Annotated[TimeUnit | None, Option(help="Unit of the trace's timestamps. Default: inferred.")]
BlockTokensOption = Annotated[
    int | None,
    Option(metavar="N", min=1, max=10_000_000, help="Tokens per entry of hash_ids. Default: inferred."),
]
