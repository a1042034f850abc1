"""Warnings tell a client which parts of its request were ignored. They travel as a list of strings."""

from collections.abc import Sequence

_MAX_HEADER_CHARACTERS = 2000


def warn_once(warnings: list[str], warning: str) -> None:
    if warning not in warnings:
        warnings.append(warning)


def warning_headers(warnings: Sequence[str]) -> dict[str, str]:
    text = "; ".join(warnings).encode("unicode_escape").decode()
    return {"X-Tercet-Warning": text[:_MAX_HEADER_CHARACTERS]} if text else {}
