"""The command-line options that `bench` and `plan` share. Every start of `tercet` imports this."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option


def option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text)


def count(text: str, least: int = 1, most: int | None = 10_000_000) -> Any:
    return Option(metavar="N", min=least, max=most, help=text)


TraceOption = Annotated[Path | None, option("FILE", "An Azure, BurstGPT or Mooncake trace.")]
TimeUnitOption = Annotated[
    Literal["s", "ms", "us", "ns"] | None, Option(help="Unit of the trace's timestamps. Default: inferred.")
]
BlockTokensOption = Annotated[int | None, count("Tokens per entry of hash_ids. Default: inferred.")]
