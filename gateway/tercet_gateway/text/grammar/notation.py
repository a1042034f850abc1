"""Writes the Lark for the parts of a value that differ between notations: punctuation, keys and strings."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tercet_gateway.text.call_format import Notation, TaggedArguments, ToolCallFormat, ValueForm
from tercet_gateway.text.grammar.dialects import Json
from tercet_gateway.text.grammar.lark import (
    ANY_BYTES,
    ANY_TEXT,
    Split,
    escape_for_class,
    key_string,
    literal,
    search_regex,
    string,
)
from tercet_gateway.text.grammar.object_rules import JSON_OBJECT, Punctuation

_BLANKS = r"[ \n]{0,200}"
_JSON_ARRAY = JSON_OBJECT._replace(opening='"["', closing='"]"', empty='"[" "]"')
_PYTHON_TEXT = (
    r"/([^'\\\x00-\x1F]|\\['\x22\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-ce-f][0-9a-f]{3}|\\U000[1-9a-f][0-9a-f]{4})*/"
)
_CODE_POINT = r"\\u([0-9a-ce-f][0-9a-f]|d[0-7]|d[89ab][0-9a-f]{2}\\ud[c-f])[0-9a-f]{2}"
ESCAPED_STRING = rf'/"([^"\\\x00-\x1F]|\\["\\bfnrt]|{_CODE_POINT})*"/'
"""llguidance's own strings have such escapes only for control characters."""
_UNESCAPED = r"/[^'\\\x00-\x1F]*/"
_ANY_KEY = r'/([^"\\\x00-\x1F]|\\["\\bfnrt])*/'
"""Each character has one spelling, so a named key cannot pass for another."""
_PLAIN_KEY = r'/[^"\\\x00-\x1F]*/'
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]+W|([0-9]+[YMD]){1,3}|([0-9]+[YMD]){0,3}T([0-9]+[HMS]){1,3})",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]+",
}
"""llguidance knows these formats only within JSON strings."""


@dataclass(frozen=True)
class Syntax:
    """How a value is written. It holds no tokenizer, so it can be a cache's key."""

    notation: Notation = "json"
    tags: TaggedArguments | None = None
    tokens: tuple[tuple[str, int], ...] = ()
    """The markers in the tags that llguidance knows only by their ids."""

    @classmethod
    def of(cls, calls: ToolCallFormat, split: Split, piece: Callable[[int], bytes]) -> Self:
        ids = {
            part for text in calls.literals for part in split(text) if isinstance(part, int) and calls.tags
        }
        return cls(calls.notation, calls.tags, tuple((piece(it).decode(), it) for it in sorted(ids)))

    def split(self, text: str) -> list[str | int]:
        ids = dict(self.tokens)
        markers = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
        return [ids.get(part, part) for part in re.split(f"({markers})", text) if part]

    def literal(self, text: str) -> str:
        return literal(text, self.split)

    def after_key(self, form: ValueForm) -> str:
        """A CDATA section's opening is a lexeme of its own, so that a plain string can begin with `<` too."""
        assert self.tags
        shared = (
            self.tags.forms[0].after_key if form.is_raw and self.longer_openings(self.tags.forms[0]) else ""
        )
        return f"{self.literal(shared)} {self.literal(form.after_key.removeprefix(shared))}"

    def longer_openings(self, form: ValueForm) -> list[str]:
        """What other forms of strings add to this one's opening. Its own strings may not begin so."""
        assert self.tags
        others = (it.after_key for it in self.tags.forms if it.is_raw and it != form)
        return [it.removeprefix(form.after_key) for it in others if it.startswith(form.after_key)]

    @cached_property
    def tagged(self) -> Punctuation:
        """The rule of each value begins with the text after its key."""
        assert self.tags
        first, between, empty = map(self.literal, self.tags[:3])
        return Punctuation(first, between, "", empty or '""', "", string)

    @cached_property
    def object(self) -> Punctuation:
        if self.notation == "tags":
            return self.tagged._replace(opening=self.tagged.comma, empty='""')
        keys = {"python": _python_key, "bare": string}
        return self._spaced(JSON_OBJECT, r"\{", r"\}")._replace(key=keys.get(self.notation, key_string))

    @cached_property
    def array(self) -> Punctuation:
        return self.object if self.notation == "tags" else self._spaced(_JSON_ARRAY, r"\[", r"\]")

    def _spaced(self, usual: Punctuation, opening: str, closing: str) -> Punctuation:
        if self.notation == "flexible":
            opening, closing = f"/{opening}{_BLANKS}/", f"/{_BLANKS}{closing}/"
            return Punctuation(opening, f"/,{_BLANKS}/", closing, f"{opening} {closing}", "/: ?/")
        return usual._replace(comma='","', colon='":"') if self.notation in ("compact", "bare") else usual

    def chosen_key(self, conditions: Sequence[str], *, tagged: bool) -> str:
        """The lexeme of a key that the model chooses, and that fits some regular conditions."""

        def fitting(characters: str) -> str:
            return f"({' & '.join([characters, *conditions])})"

        if self.tags and (tagged or self.notation == "bare"):
            ends = {*"<>/\"'{}(),", *(form.after_key[0] for form in self.tags.forms), ":" * (not tagged)}
            banned = escape_for_class(sorted(ends))
            return fitting(f"/[^\\x00-\\x20{banned}][^\\x00-\\x1F{banned}]*/")
        in_json = f'"\\"" {fitting(_PLAIN_KEY if conditions else _ANY_KEY)} "\\""'
        return f'({in_json} | "\'" {fitting(_UNESCAPED)} "\'")' if self.notation == "python" else in_json


JSON = Syntax()


def _python_key(key: str) -> str:
    return f"({key_string(key)} | {string(repr(key))})" if repr(key)[0] == "'" else key_string(key)


def text_conditions(parts: Sequence[Json], warn: Callable[[str], None]) -> list[str] | None:
    """The regular expressions that a string without quotes must all match. None if no string fits."""
    found = []
    for part in parts:
        if "enum" in part:
            if not (texts := [it for it in part["enum"] if isinstance(it, str)]):
                return None
            found.append(f"({' | '.join(map(string, texts))})")
        if "minLength" in part or "maxLength" in part:
            found.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
        if "pattern" in part:
            found.append(search_regex(str(part["pattern"])))
        if regex := _FORMATS.get(str(part.get("format"))):
            found.append(f"/{regex}/")
        elif "format" in part:
            warn(f"the format {json.dumps(part['format'])[:40]} cannot be enforced in this model's calls")
    return found


def python_string(conditions: Sequence[str]) -> str:
    """A string in single quotes. One with conditions has no escapes, since a JSON string can have those."""
    return f'"\'" ({" & ".join([_UNESCAPED, *conditions]) if conditions else _PYTHON_TEXT}) "\'"'


def without(banned: str, conditions: Sequence[str]) -> str:
    """Text that fits the conditions, and does not contain `banned`."""
    ban = f"~({ANY_TEXT} {string(banned)} {ANY_BYTES})"
    return f"({' & '.join([ANY_TEXT, *conditions, ban])})"
