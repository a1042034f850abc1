"""Words for what pydantic finds wrong with a resource: the field, the fault and the fix."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tercet_core.resources.documents import FieldPath

MAX_SHOWN = 20

_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "bool_type": "true or false",
    "list_type": "a list, each item starting with '- '",
    "dict_type": "a section of `key: value` lines",
    "model_type": "a section of `key: value` lines",
}
_BOUNDS = {
    "greater_than_equal": "is too small; use {ge} or more",
    "less_than_equal": "is too large; use {le} or less",
    "too_short": "is empty; add at least one item",
    "too_long": "has {actual_length} items; use at most {max_length}",
    "string_too_short": "is empty; fill it in or remove it",
    "string_too_long": "is too long; use at most {max_length} characters",
}


@dataclass(frozen=True)
class Mistake:
    path: FieldPath
    message: str

    def __str__(self) -> str:
        return f"{_spell(self.path)}: {self.message}" if self.path else self.message


def field_errors(kind: type[BaseModel], error: ValidationError) -> list[Mistake]:
    """The first `MAX_SHOWN` mistakes. A field that is missing because it is misspelt counts once."""
    details = error.errors()[:MAX_SHOWN]
    misspelt = {
        (*detail["loc"][:-1], closest(str(detail["loc"][-1]), _fields(kind, detail["loc"][:-1])))
        for detail in details
        if detail["type"] == "extra_forbidden"
    }
    return [
        Mistake(detail["loc"], _message(kind, detail))
        for detail in details
        if detail["type"] != "missing" or detail["loc"] not in misspelt
    ]


def closest(word: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:80].lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def _message(kind: type[BaseModel], detail: ErrorDetails) -> str:
    fault, path, value, context = detail["type"], detail["loc"], detail["input"], detail.get("ctx", {})
    if fault == "extra_forbidden":
        return f"unknown field; {_instead_of(kind, path)}"
    if fault == "missing":
        return "is required; add it"
    if fault == "value_error":
        return str(context["error"])
    if fault == "literal_error":
        return f"{_describe(value)} is not supported; use {context['expected']}"
    if fault in _WANTED:
        return f"must be {_WANTED[fault]}, not {_describe(value)}{_quoting_advice(fault, value)}"
    return _BOUNDS[fault].format_map(context) if fault in _BOUNDS else detail["msg"]


def _instead_of(kind: type[BaseModel], path: FieldPath) -> str:
    name, fields = str(path[-1]), _fields(kind, path[:-1])
    homes = [_spell(home) for home in _homes(kind, name)]
    match = closest(name, fields)
    if match:
        return f"did you mean {match}?"
    if homes:
        return f"it belongs under {' or '.join(homes[:3])}, so check its indentation"
    return f"the fields here are {', '.join(fields)}"


def _describe(value: object) -> str:
    if value is None:
        return "an empty value"
    if isinstance(value, bool):
        return f"a word that YAML reads as {str(value).lower()}"
    if isinstance(value, int | float):
        return "a number" if isinstance(value, int) else "a decimal number"
    if isinstance(value, str):
        return repr(value[:80])
    return "a list" if isinstance(value, list) else "a section"


def _quoting_advice(fault: str, value: object) -> str:
    if fault == "string_type" and isinstance(value, int | float):
        return "; put it in quotes"
    if fault in ("int_type", "bool_type") and re.fullmatch("[0-9]+|true|false", str(value)):
        return "; remove the quotes" if isinstance(value, str) else ""
    return ""


def _spell(path: FieldPath) -> str:
    """As in `spec.models[0].name`. An odd key is quoted, so that a mistake stays on one line."""
    steps = [
        f".{step}" if isinstance(step, str) and re.fullmatch(r"[\w-]{1,80}", step) else f"[{step!r:.80}]"
        for step in path
    ]
    return "".join(steps).removeprefix(".")


def _fields(kind: type[BaseModel] | None, path: FieldPath = ()) -> dict[str, type[BaseModel] | None]:
    """The fields of the section at `path`, each with its own section if it holds one."""
    if kind is None:
        return {}
    fields = {field.alias or name: _section_in(field.annotation) for name, field in kind.model_fields.items()}
    names = [step for step in path if isinstance(step, str)]
    return _fields(fields.get(names[0]), names[1:]) if names else fields


def _section_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _homes(kind: type[BaseModel], name: str) -> Iterator[FieldPath]:
    """The sections that have a field of this name."""
    for field, section in _fields(kind).items():
        if section is not None and field != "status":
            if name in _fields(section):
                yield (field,)
            yield from ((field, *home) for home in _homes(section, name))
