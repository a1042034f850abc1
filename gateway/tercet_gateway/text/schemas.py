"""From a client's JSON schema to one that llguidance can enforce."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher

from tercet_core.constraint import LIMITS
from tercet_gateway.errors import RequestError, invalid
from tercet_gateway.text.calls import Schema

MAX_SCHEMA_CHARACTERS = 1 << 20
MAX_SCHEMA_DEPTH = 100
"""In levels of JSON. llguidance reads 128."""
_REMEMBERED_CHARACTERS = 16_384
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As templates write JSON, so the next turn finds a call's KV. Nor can a model lose itself in blanks."""
_LENIENT = _SPACING | {"lenient": True, "coerce_one_of": True}
_REFERRING = frozenset({"$ref", "anyOf", "const", "enum"})
_COMBINERS = _REFERRING | {"allOf", "oneOf", "patternProperties", "minProperties"}
_SHAPING = _COMBINERS | {"properties", "required", "additionalProperties", "items", "prefixItems"}
_OFTEN_BEYOND = frozenset({"pattern", "patternProperties", "multipleOf"})
"""llguidance knows these, but not all their values. Its regular expressions have no look-around."""
_WIDEST = 10**18
_NAMED_CHILDREN = frozenset({"properties", "$defs", "definitions"})
_CHILDREN = frozenset({"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"})

Json = dict[str, Any]


class Enforced(NamedTuple):
    text: str
    """The schema, as JSON."""
    warning: str | None = None


def enforceable(schema: Schema, *, arguments: bool = False) -> Enforced:
    """`arguments` are always an object. Raises RequestError. A large schema takes long, without the GIL."""
    try:
        return _enforceable(schema, arguments)
    except RequestError as error:
        if not schema.foreign:
            raise
        return Enforced(json.dumps({"type": "object", "x-guidance": _SPACING}), str(error))


def _enforceable(schema: Schema, arguments: bool) -> Enforced:
    body = dict(schema.body)
    if arguments:
        kinds = body.get("type", "object")
        if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
            raise invalid(f"{schema.param} must be the schema of an object", schema.param)
        body["type"] = "object"
        if body.get("properties") == {}:  # Further down, that is how people write "any object".
            body = _closed(body)
    text = json.dumps(body)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise invalid(f"{schema.param} is over {MAX_SCHEMA_CHARACTERS >> 20} MiB", schema.param)
    if _deeper_than(MAX_SCHEMA_DEPTH, body):
        raise invalid(f"{schema.param} is nested over {MAX_SCHEMA_DEPTH} levels deep", schema.param)
    try:
        enforced = (_remembered if len(text) <= _REMEMBERED_CHARACTERS else _enforced)(text, schema.strict)
    except ValueError as error:
        raise invalid(f"{schema.param} cannot be enforced: {error}", schema.param) from None
    warning = enforced.warning and f"{schema.param} is enforced only in part: {enforced.warning}"
    return enforced._replace(warning=warning)


def _deeper_than(levels: int, node: object) -> bool:
    if not isinstance(node, dict | list):
        return False
    children = node.values() if isinstance(node, dict) else node
    return not levels or any(_deeper_than(levels - 1, child) for child in children)


def _enforced(text: str, strict: bool) -> Enforced:
    body = json.loads(text)
    if not _intersects(text, body):
        body = _each(body, lambda node: _closed(node) if node.get("properties") else node)
    exact = json.dumps(body | {"x-guidance": _SPACING})
    if not _complaint(exact):
        return Enforced(exact)
    body = _each(body, _within_reach)
    exact = json.dumps(body | {"x-guidance": _SPACING})
    if not (complaint := _complaint(exact)):
        return Enforced(exact)
    for looser in () if strict else (body, _each(body, _loosened)):
        if not _complaint(lenient := json.dumps(looser | {"x-guidance": _LENIENT})):
            return Enforced(lenient, complaint)
    raise ValueError(complaint)


_remembered = lru_cache(1024)(_enforced)


def _complaint(schema: str) -> str:
    message = LLMatcher.validate_grammar(f"start: %json {schema}", limits=LIMITS).partition("\n")[0]
    return message.split(": ", 1)[-1][:300] if message.startswith("at ") else message[:300]


def _intersects(text: str, body: Json) -> bool:
    """Whether some value must fit two parts at once. Closing one would then forbid the other's fields."""
    found = any(f'"{word}"' in text for word in ("allOf", "oneOf"))

    def look(node: Json) -> Json:
        nonlocal found
        found |= not _REFERRING.isdisjoint(node) and len(_SHAPING.intersection(node)) > 1
        return node

    _each(body, look)
    return found


def _closed(node: Json) -> Json:
    """What fits the result fits the original. Given leave to add fields, a small model never stops."""
    known, required = node["properties"], node.get("required", [])
    plain = isinstance(known, dict) and isinstance(required, list) and _COMBINERS.isdisjoint(node)
    if plain and all(isinstance(name, str) and name in known for name in required):
        return {"additionalProperties": False} | node
    return node


def _within_reach(node: Json) -> Json:
    """Generators write a number type's whole range as its bounds, and name dialects that llguidance lacks."""
    result = {key: value for key, value in node.items() if key != "$schema"}
    for key, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(bound := node.get(key), int | float) and bound * sign > _WIDEST:
            result[key] = _WIDEST * sign
    return result


def _loosened(node: Json) -> Json:
    return {key: value for key, value in node.items() if key not in _OFTEN_BEYOND}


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
