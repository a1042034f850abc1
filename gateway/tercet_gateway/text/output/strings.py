"""Reads strings in plain quotes, with JSON's or Python's escapes."""

import ast
import re
from collections.abc import Collection

import pydantic_core

from tercet_gateway.text.output.scanner import Read, Scanner, Sink

_ESCAPE = re.compile(
    r"(?P<json>\\[\\\"nrt]|\\u[dD][89abAB]HH\\u[dD][c-fC-F]HH|\\u(?![dD][89a-fA-F])HHHH)"
    r"|(?P<python>\\'|\\xHH|\\U000(?!0)HHHHH)|\\.?".replace("H", "[0-9a-fA-F]")
)
"""Any other backslash stays, such as that of `\\d` or `\\b` in a regular expression."""
_LONGEST_ESCAPE = 12


def read_literal(scanner: Scanner, quote: str) -> Read[str]:
    """The rest of a string in JSON or Python, as JSON. Empty if it is neither."""
    parts = [quote]
    while (marker := (yield from scanner.until([quote, f"\\{quote}", "\\\\"], parts.append))) is not None:
        scanner.skip(marker)
        parts.append(marker)
        if marker == quote:
            try:
                source = "".join(parts)
                text = pydantic_core.from_json(source) if quote == '"' else ast.literal_eval(source)
                return pydantic_core.to_json(text).decode()  # It refuses half of a surrogate pair.
            except (SyntaxError, ValueError):
                break
    return ""


def read_quoted(scanner: Scanner, ends: Collection[str], sink: Sink) -> Read[bool]:
    """Streams the text before one of `ends`, for a model that escapes some strings and not others.

    A real line break shows that this string is not escaped, so backslashes after it stay.
    """
    is_escaped = True
    while (marker := (yield from scanner.until([*ends, "\\", "\n"], sink, is_due=True))) in ("\\", "\n"):
        while marker == "\\" and len(scanner.held) < _LONGEST_ESCAPE and not scanner.last:
            yield
        if escape := _ESCAPE.match(scanner.held):
            scanner.skip(escape[0])
            sink(_decoded(escape) if is_escaped else escape[0])
        else:
            is_escaped = False
            scanner.skip("\n")
            sink("\n")
    return marker is not None


def _decoded(escape: re.Match[str]) -> str:
    if escape["json"]:
        return str(pydantic_core.from_json(f'"{escape[0]}"'))
    return escape[0].encode().decode("unicode_escape") if escape["python"] else escape[0]
