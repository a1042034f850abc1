"""Describes the text around a model's tool calls and their arguments. `formats.py` has the rest."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

NAME, KEY, ID = "\ue000", "\ue001", "\ue002"
"""In a format's text, these stand for the tool's name, an argument's key, and a call's id or number."""
ID_PATTERN = "[A-Za-z0-9_-]{1,64}"
TAG = re.compile(r"<[^\s<>\]][^\s<>]*>|\[/?[A-Z][A-Z_ ]+\]")
"""What markers look like. Whether one is a token does not matter to the description."""
ITEM = "item"
"""The key of an array's elements, where nested values are tagged too."""

Notation = Literal["json", "ascii", "compact", "flexible", "python", "bare", "tags"]
"""How objects and arrays are written: as JSON (the usual, with `\\u` escapes, with no spaces, with any), as
Python prints them, with keys that have no quotes, or with the same tags as the arguments."""


class ValueForm(NamedTuple):
    """The text around an argument's value, if that has one of these JSON types."""

    types: frozenset[str]
    after_key: str
    after_value: str

    @property
    def is_raw(self) -> bool:
        """The value is a string that the template does not escape, and that lasts until `end`."""
        return self.types == {"string"}

    @property
    def is_quoted(self) -> bool:
        """It is in plain quotes, so the model may write Python's escapes although the template does not."""
        return self.after_value in ("'", '"')

    @property
    def end(self) -> str:
        return self.after_value.partition(KEY)[0]

    @property
    def inline_end(self) -> str:
        """`end` without the newline before it, which models sometimes leave out."""
        return self.end[1:] if self.end.startswith("\n<") and self.end.endswith(">") else ""


class TaggedArguments(NamedTuple):
    """Arguments that are written one at a time. After `first` or `between` comes a key, and then a form."""

    first: str
    between: str
    empty: str
    """Stands in place of the arguments if there are none."""
    forms: tuple[ValueForm, ...]
    followers: tuple[str, ...] = ()
    """What may come after an argument. A plain quote or an `inline_end` ends a string only before one."""

    @property
    def quote(self) -> str:
        return next(form.end for form in self.forms if form.is_raw)


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The text around a model's tool calls. Each tuple holds alternatives, the usual one first.

    In order: an opening, a name, a head, the arguments, and then a closing, or a separator and the next name.
    """

    label: str
    openings: tuple[str, ...]
    heads: tuple[str, ...]
    separators: tuple[str, ...]
    """Empty if a reply has at most one call."""
    closings: tuple[str, ...]
    tags: TaggedArguments | None = None
    """None if the arguments are one JSON object."""
    notation: Notation = "json"
    text_after: bool = False
    """The answer's text comes after the calls."""
    before_name: str = ""
    name_last: tuple[str, str] | None = None
    """If a call may also have its name last, the text before and after its arguments then."""

    @property
    def literals(self) -> list[str]:
        found = [*self.openings, *self.heads, *self.separators, *self.closings]
        found += [self.before_name, *(self.name_last or ())]
        if tags := self.tags:
            found += [tags.first, tags.between, tags.empty]
            found += [text for form in tags.forms for text in (form.after_key, form.after_value)]
        return found


BUILT_IN = ToolCallFormat(
    "built-in", ('<tool_call>[{"name": "',), ('", "arguments": ',), ('}, {"name": "',), ("}]</tool_call>",)
)
"""For chat templates that know no tools. `prompt/instructions.py` teaches it to the model."""


def trigger(lead: str, others: Iterable[str]) -> str:
    """The part of a lead that commits to calls: up to its first tag, unless `others` begin so too."""
    fixed = lead.partition(ID)[0]
    tag = TAG.search(fixed)
    short = fixed[: tag.end()] if tag else fixed
    return fixed if any(it.startswith(short) for it in others) else short


def with_name(texts: Collection[str], name: str) -> list[str]:
    return [text.replace(NAME, name) for text in texts]
