"""Turns pydantic's validation errors into `FieldError`s that say what is wrong and how to fix it."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tercet_core.errors import FieldError, FieldPath, format_path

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
    "greater_than_equal": ("is too small", "use {ge} or more"),
    "less_than_equal": ("is too large", "use {le} or less"),
    "too_short": ("is empty", "add at least one item"),
    "too_long": ("has {actual_length} items", "use at most {max_length}"),
    "string_too_short": ("is empty", "fill it in or remove it"),
    "string_too_long": ("is too long", "use at most {max_length} characters"),
}


def field_errors(kind: type[BaseModel], error: ValidationError) -> list[FieldError]:
    """The first `MAX_SHOWN` errors. A field that is missing because it is misspelt counts once."""
    details = error.errors()[:MAX_SHOWN]
    misspelt = {
        (*detail["loc"][:-1], _closest(str(detail["loc"][-1]), _fields(kind, detail["loc"][:-1])))
        for detail in details
        if detail["type"] == "extra_forbidden"
    }
    return [
        FieldError(detail["loc"], *_describe_error(kind, detail))
        for detail in details
        if detail["type"] != "missing" or detail["loc"] not in misspelt
    ]


def _closest(word: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:80].lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def _describe_error(kind: type[BaseModel], detail: ErrorDetails) -> tuple[str, str]:
    """The message and the fix."""
    code, path, value, context = detail["type"], detail["loc"], detail["input"], detail.get("ctx", {})
    if code == "extra_forbidden":
        return "unknown field", _unknown_field_advice(kind, path)
    if code == "missing":
        return "is required", "add it"
    if code == "literal_error":
        return f"{_describe_value(value)} is not supported", f"use {context['expected']}"
    if code in _WANTED:
        return f"must be {_WANTED[code]}, not {_describe_value(value)}", _quoting_advice(code, value)
    if code in _BOUNDS:
        message, fix = _BOUNDS[code]
        return message.format_map(context), fix.format_map(context)
    return str(context["error"]) if code == "value_error" else detail["msg"], ""


def _unknown_field_advice(kind: type[BaseModel], path: FieldPath) -> str:
    name, fields = str(path[-1]), _fields(kind, path[:-1])
    sections = [format_path(it) for it in _sections_with(kind, name)]
    if match := _closest(name, fields):
        return f"did you mean {match}?"
    if sections:
        return f"it belongs under {' or '.join(sections[:3])}, so check its indentation"
    return f"the fields here are {', '.join(fields)}"


def _describe_value(value: object) -> str:
    if value is None:
        return "an empty value"
    if isinstance(value, bool):
        return f"a word that YAML reads as {str(value).lower()}"
    if isinstance(value, int | float):
        return "a number" if isinstance(value, int) else "a decimal number"
    if isinstance(value, str):
        return repr(value[:80])
    return "a list" if isinstance(value, list) else "a section"


def _quoting_advice(code: str, value: object) -> str:
    if code == "string_type" and isinstance(value, int | float):
        return "put it in quotes"
    looks_quoted = isinstance(value, str) and re.fullmatch("[0-9]+|true|false", value)
    if code in ("int_type", "bool_type") and looks_quoted:
        return "remove the quotes"
    return ""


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


def _sections_with(kind: type[BaseModel], name: str) -> Iterator[FieldPath]:
    """The sections that have a field of this name."""
    for field, section in _fields(kind).items():
        if section is not None and field != "status":
            if name in _fields(section):
                yield (field,)
            yield from ((field, *inner) for inner in _sections_with(section, name))
