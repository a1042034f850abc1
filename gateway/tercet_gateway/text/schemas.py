"""From a client's JSON schema to one that llguidance can enforce."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher

from tercet_core.constraint import LIMITS
from tercet_gateway.errors import invalid
from tercet_gateway.text.calls import Schema

MAX_SCHEMA_CHARACTERS = 1 << 20
_REMEMBERED_CHARACTERS = 16_384
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As templates write JSON, so the next turn finds a call's KV. Nor can a model lose itself in blanks."""
_LENIENT = _SPACING | {"lenient": True, "coerce_one_of": True}
_COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"})
_NAMED_CHILDREN = frozenset({"properties", "$defs", "definitions"})
_CHILDREN = frozenset({"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"})

Json = dict[str, Any]


class Enforced(NamedTuple):
    text: str
    """The schema, as JSON."""
    warning: str | None = None


def enforceable(schema: Schema, *, arguments: bool = False) -> Enforced:
    """`arguments` are always an object. Raises RequestError. A large schema takes long, without the GIL."""
    body = dict(schema.body)
    if arguments:
        if body.setdefault("type", "object") != "object":
            raise invalid(f"{schema.param} must be the schema of an object", schema.param)
        if body.get("properties") == {}:  # Further down, that is how people write "any object".
            body = _closed(body)
    text = json.dumps(body)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise invalid(f"{schema.param} is over {MAX_SCHEMA_CHARACTERS >> 20} MiB", schema.param)
    try:
        enforced = (_remembered if len(text) <= _REMEMBERED_CHARACTERS else _enforced)(text, schema.strict)
    except ValueError as error:
        raise invalid(f"{schema.param} cannot be enforced: {error}", schema.param) from None
    warning = enforced.warning and f"{schema.param} is enforced only in part: {enforced.warning}"
    return enforced._replace(warning=warning)


def _enforced(text: str, strict: bool) -> Enforced:
    body = json.loads(text)
    if not any(f'"{word}"' in text for word in ("allOf", "oneOf")):  # There, closing a part changes the rest.
        body = _each(body, lambda node: _closed(node) if node.get("properties") else node)
    exact = json.dumps(body | {"x-guidance": _SPACING})
    if not (complaint := _complaint(exact)):
        return Enforced(exact)
    for looser in () if strict else (body, _each(body, _without_pattern)):
        if not _complaint(lenient := json.dumps(looser | {"x-guidance": _LENIENT})):
            return Enforced(lenient, complaint)
    raise ValueError(complaint)


_remembered = lru_cache(1024)(_enforced)


def _complaint(schema: str) -> str:
    message = LLMatcher.validate_grammar(f"start: %json {schema}", limits=LIMITS).partition("\n")[0]
    return message.split(": ", 1)[-1][:300] if message.startswith("at ") else message[:300]


def _closed(node: Json) -> Json:
    """What fits the result fits the original. Given leave to add fields, a small model never stops."""
    known, required = node["properties"], node.get("required", [])
    plain = isinstance(known, dict) and isinstance(required, list) and _COMBINERS.isdisjoint(node)
    if plain and all(isinstance(name, str) and name in known for name in required):
        return {"additionalProperties": False} | node
    return node


def _without_pattern(node: Json) -> Json:
    """llguidance's regular expressions have no look-around."""
    return {key: value for key, value in node.items() if key != "pattern"}


def _each(node: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to a schema and to those within it."""
    if isinstance(node, list):
        return [_each(item, change) for item in node]
    if not isinstance(node, Mapping):
        return node
    result = dict(node)
    for key, value in node.items():
        if key in _NAMED_CHILDREN and isinstance(value, Mapping):
            result[key] = {name: _each(child, change) for name, child in value.items()}
        elif key in _CHILDREN:
            result[key] = _each(value, change)
    return change(result)
