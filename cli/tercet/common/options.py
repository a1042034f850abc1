"""The command-line options that `bench` and `plan` share. Every start of `tercet` imports this."""

from typing import Any, Literal

from typer import Option

TimeUnit = Literal["s", "ms", "us", "ns"]


def option(metavar: str | None, text: str, default: object = None) -> Any:
    """A default of `...` makes the option required."""
    return Option(default, metavar=metavar, help=text)


def count(text: str, default: object = None, least: int = 1, most: int | None = 10_000_000) -> Any:
    return Option(default, metavar="N", min=least, max=most, help=text)


TRACE = option("FILE", "An Azure, BurstGPT or Mooncake trace.")
TIME_UNIT = option(None, "Unit of the trace's timestamps. Default: inferred.")
BLOCK_TOKENS = count("Tokens per entry of hash_ids. Default: inferred.")
