"""Rewrites the nonstandard keywords of one schema object as standard JSON Schema.

It covers older drafts, OpenAPI, Gemini's dumps and the type names of programming languages. Subschemas are
left as they are, so a property's name, a default or an example is never taken for a keyword.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]

BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
"""The keywords that bound a number: -1 from below, 1 from above."""
COUNTS = ("minItems", "maxItems", "minProperties", "maxProperties")
TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

_TYPE_NAMES = {
    "null": "none nonetype nil void",
    "boolean": "bool",
    "integer": "int long short byte bigint int8 int16 int32 int64 uint uint8 uint16 uint32 uint64 i32 i64",
    "number": "float double decimal real numeric float32 float64 f32 f64",
    "string": "str text char",
    "array": "list tuple set sequence arraylist vec",
    "object": "dict dictionary map mapping hashmap record",
}
_TYPE_OF = {name: kind for kind, names in _TYPE_NAMES.items() for name in (kind, *names.split())}
_ANY_TYPE = frozenset({"", "any", "unknown", "mixed", "json", "type_unspecified"})
_OPTIONAL_TYPE = re.compile(r"optional\[(.+)\]")
_LIST_TYPE = re.compile(r"(?:list|array|sequence)[\[<](.+)[\]>]|(\w+)\[\]")
_TYPE_ARGUMENTS = re.compile(r"[\[<].*[\]>]|, ?optional$")
_LONGEST_TYPE = 100
_WITH_NULLABLE = {"nullable", "description", "title", "default"}

_DECODED = (*BOUNDS, *COUNTS, "minLength", "maxLength", "multipleOf")
_DECODED += ("additionalProperties", "nullable", "uniqueItems", "enum")
_ALIASES = {
    re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", keyword): keyword
    for keyword in (*_DECODED, "anyOf", "oneOf", "allOf", "prefixItems")
} | {"x-nullable": "nullable", "divisibleBy": "multipleOf"}


def standard_keywords(schema: Mapping[str, Any], warn: Callable[[str], None]) -> Json:
    """`type` becomes a set, `const` an `enum`, and `nullable` stays. `warn` is told what is left out."""
    result = {_ALIASES.get(key, key): value for key, value in schema.items() if value is not None}
    for keyword in result.keys() & _DECODED:
        result[keyword] = parse_quoted(result[keyword])
    if isinstance(reference := result.get("ref"), str) and reference.startswith("#/"):
        result.setdefault("$ref", reference)
    if "type" in result:
        _read_type(result, warn)
    if isinstance(parts := result.get("allOf"), list) and any(map(_only_adds_null, parts)):
        result["nullable"] = True
    _read_old_drafts(result)
    _read_required(result)
    _read_enum(result, schema, warn)
    for keyword, no_effect in (("uniqueItems", False), ("format", "enum"), ("format", "")):
        if result.get(keyword) == no_effect:
            del result[keyword]
    if result.get("properties") == []:  # PHP writes an empty object this way.
        result["properties"] = {}
    return result


def parse_quoted(value: Any) -> Any:
    """The JSON value in a string, such as a quoted number. Anything else stays as it is."""
    try:
        return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    except ValueError:
        return value


def type_of(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return "integer" if whole else _TYPE_OF[type(value).__name__.lower()]


def _only_adds_null(part: Any) -> bool:
    """OpenAPI 3.0 ignores what is beside a `$ref`, so generators join it to `nullable` with `allOf`."""
    return isinstance(part, dict) and part.get("nullable") is True and part.keys() <= _WITH_NULLABLE


def _read_type(schema: Json, warn: Callable[[str], None]) -> None:
    given, types = schema.pop("type"), set[str]()
    pending = list(given) if isinstance(given, list) else [given]
    alone = len(pending) == 1
    while pending:
        name = str(pending.pop())[:_LONGEST_TYPE].strip().lower().removeprefix("typing.")
        plain = _TYPE_ARGUMENTS.sub("", name)
        if name in _ANY_TYPE:
            return
        if optional := _OPTIONAL_TYPE.fullmatch(name):
            pending += [optional[1], "null"]
        elif alone and (listed := _LIST_TYPE.fullmatch(name)):
            types.add("array")
            schema.setdefault("items", {"type": listed[1] or listed[2]})
        elif plain in _TYPE_OF:
            types.add(_TYPE_OF[plain])
        elif len(options := re.split(r"[|,]| or ", plain)) > 1:
            pending, alone = pending + options, False
        else:
            warn(f"the type {json.dumps(given)[:_LONGEST_TYPE]} is unknown")
            return
    if types:
        schema["type"] = frozenset(types | {"integer"} if "number" in types else types)


def _read_old_drafts(schema: Json) -> None:
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        if positions := schema.pop("items"):
            schema["prefixItems"] = positions
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    for keyword in schema.keys() & {*COUNTS, "minLength", "maxLength"}:
        if isinstance(count := schema[keyword], float) and count.is_integer():
            schema[keyword] = int(count)


def _read_required(schema: Json) -> None:
    """Draft 3, and many people since, write `required: true` in the property's own schema."""
    names, properties = parse_quoted(schema.get("required", [])), schema.get("properties")
    names = [] if isinstance(names, bool) else [names] if isinstance(names, str) else names
    if isinstance(names, list) and isinstance(properties, dict):
        marks = {name: it.get("required") for name, it in properties.items() if isinstance(it, dict)}
        names = [*names, *(name for name, mark in marks.items() if parse_quoted(mark) is True)]
    schema["required"] = names


def _read_enum(schema: Json, original: Mapping[str, Any], warn: Callable[[str], None]) -> None:
    types = schema.get("type", TYPES)
    # A dump that has null for each unset keyword has it for `const` too.
    dumped = any(original.get(keyword, True) is None for keyword in ("type", "enum", "items", "properties"))
    if "const" in schema or ("const" in original and "null" in types and not dumped):
        if "enum" in schema:
            schema["allOf"] = [{"allOf": schema.get("allOf", [])}, {"enum": schema["enum"]}]
        schema["enum"] = [original["const"]]
    values = schema.get("enum")
    typed_enum = isinstance(values, list) and "type" in schema and "const" not in schema
    if typed_enum and ("null" in types) != (None in schema["enum"]):
        schema["nullable"] = True  # Whoever writes null in only one of the two still means to allow it.
    if not isinstance(values, list) or any(type_of(value) in types for value in values):
        return
    # Gemini's enums are strings, whatever the type.
    if unquoted := [value for value in map(parse_quoted, values) if type_of(value) in types]:
        schema["enum"] = unquoted
    else:
        warn("no value of its enum has its type")
        del schema["enum"]
