"""Pieces of llguidance's Lark syntax, and llguidance's validation of a grammar."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tercet_core.models.grammar import GRAMMAR_LIMITS
from tercet_gateway.text.call_format import ID, ID_PATTERN

Split = Callable[[str], Sequence[str | int]]
"""Splits a format's text into plain text and the ids of its tokens."""

ANY_TEXT = "/(?s:.*)/"
ANY_BYTES = r"~/[^\s\S]/"
"""Ends a negated expression. With `ANY_TEXT`, llguidance would search in vain for text that can follow."""
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""The spacing that chat templates use, so the next turn hits a call's KV. It also bars endless whitespace."""
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|[$^]", re.DOTALL)
_NEGATED_CLASS = re.compile(r"\\.|(\[\^)([]-]?)")
_NEVER = r"[^\s\S]"


def string(text: str) -> str:
    return json.dumps(text)


def literal(text: str, split: Split) -> str:
    """A format's fixed text, with any id of a call that it holds."""
    pieces = (
        " ".join(f"<[{it}]>" if isinstance(it, int) else string(it) for it in split(part))
        for part in text.split(ID)
    )
    return f" /{ID_PATTERN}/ ".join(pieces).strip()


def ending_with(
    text: str, marker: str, split: Split, add: Callable[[str, bool], str], *, is_free: bool = True
) -> str:
    """Some text and then a marker, which is spelled out or has its tokens. `text` is a regular expression.

    `add` names a new lexeme, which is lazy if its second argument says so. llguidance prefers a lazy lexeme,
    so the first marker ends the text. Text that is not free must exclude the marker, which then has only its
    tokens: llguidance fails if a spelled-out token is all that may follow.
    """
    spelled, parts = f"{text} {string(marker)}", split(marker)
    if all(isinstance(it, str) for it in parts):
        return add(spelled, True)
    lead = parts[0] if isinstance(parts[0], str) else ""
    before = add(f"{text} {string(lead)}" if lead else text, False)
    with_tokens = f"{before} {literal(marker[len(lead) :], split)}"
    return f"({add(spelled, True)} | {with_tokens})" if is_free else with_tokens


def lexeme_rule(body: str, lazy: bool) -> tuple[str, str]:
    """The name of a lexeme, and the left side of its definition. Equal lexemes get equal names."""
    name = f"l{short_hash(body)}"
    return (name, f"{name}[lazy]") if lazy else (name.upper(), name.upper())


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def key_string(key: str) -> str:
    return string(json.dumps(key, ensure_ascii=False))


def comma_separated(item: str, least: int, most: int | None, comma: str) -> str:
    """From `least` to `most` items with commas between them. Neither is 0."""
    more = f"({comma} {item}){{{least - 1},{'' if most is None else most - 1}}}" if most != 1 else ""
    return f"{item} {more}"


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of a rule that leaves a schema to llguidance, which writes an object's keys in one order."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def escape_for_class(characters: Iterable[str]) -> str:
    """Spells characters for use between a regular expression's square brackets."""
    return "".join(f"\\x{{{ord(it):x}}}" for it in characters if it)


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
