"""Pieces of llguidance's Lark syntax, and llguidance's validation of a grammar."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tercet_core.models.grammar import GRAMMAR_LIMITS

COMMA = '", "'
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""The spacing that chat templates use, so the next turn hits a call's KV. It also bars endless whitespace."""
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|[$^]", re.DOTALL)
_NEGATED_CLASS = re.compile(r"\\.|(\[\^)([]-]?)")
_NEVER = r"[^\s\S]"


def string(text: str) -> str:
    return json.dumps(text)


def key_string(key: str) -> str:
    return string(json.dumps(key, ensure_ascii=False))


def comma_separated(item: str, least: int, most: int | None) -> str:
    """From `least` to `most` items with commas between them. `most` is not 0."""
    more = f"({COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}" if most != 1 else ""
    return f"{item} {more}" if least else f"({item} {more})?"


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of a rule that leaves a schema to llguidance, which writes an object's keys in one order."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def search_regex(pattern: str) -> str:
    """Matches the texts in which `pattern` is found. A Lark regex alone must match the whole text."""

    def variant(at_start: bool, at_end: bool) -> str:
        anchors = {"^": "" if at_start else _NEVER, "$": "" if at_end else _NEVER}
        inner = _REGEX_PART.sub(lambda part: anchors.get(part[0], part[0]), pattern)
        return f"{'' if at_start else '(?s:.*)'}(?:{inner}){'' if at_end else '(?s:.*)'}"

    variants = (variant(at_start, at_end) for at_start in (True, False) for at_end in (True, False))
    return f"/{regex_to_lark('|'.join(variants), 'dw')}/"


def safe_pattern(pattern: str) -> str:
    """Excludes NUL from each negated class. Otherwise llguidance lets it match quotes and backslashes too."""
    return _NEGATED_CLASS.sub(lambda it: rf"[^\x00{re.escape(it[2])}" if it[1] else it[0], pattern)


def grammar_error(start: str, rules: Iterable[str] = ()) -> str:
    """Why llguidance refuses the grammar, or nothing. It compiles without the GIL."""
    grammar = "\n".join((f"start: {start}", *rules))
    message = LLMatcher.validate_grammar(grammar, limits=GRAMMAR_LIMITS).partition("\n")[0]
    message = message.split(": ", 1)[-1] if message.startswith("at ") else message
    return message.removeprefix("failed to compile JSON schema: ")[:300]
