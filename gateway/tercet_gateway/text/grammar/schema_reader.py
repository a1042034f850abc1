"""Reads a client's JSON schema into a graph of nodes, with references followed and each keyword checked.

A keyword that is wrong, or that cannot be enforced, is left out and noted. The rest still holds.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from tercet_gateway.text.grammar.dialects import BOUNDS, COUNTS, TYPES, Json, standard_keywords, type_of
from tercet_gateway.text.grammar.lark import grammar_error, json_rule, safe_pattern, search_regex

_MAX_BOUND = 10**18
_MAX_CHECKS = 4000
_SCALAR_KEYWORDS = (*BOUNDS, "multipleOf", "minLength", "maxLength", "pattern", "format", "enum")
_CONDITIONAL = frozenset({"if", "dependencies", "dependentSchemas", "$dynamicRef", "$recursiveRef"})
_UNENFORCED = _CONDITIONAL | {"not", "contains", "uniqueItems", "dependentRequired"}
_UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties"}
_VALUE_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("properties", "patternProperties"), lambda it: isinstance(it, dict)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum"), lambda it: isinstance(it, list)),
    **dict.fromkeys(COUNTS, lambda it: type(it) is int and it >= 0),
    "required": lambda it: isinstance(it, list) and all(isinstance(name, str) for name in it),
    "$ref": lambda it: isinstance(it, str),
}
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
"""What `referencing` raises for a schema that is not well formed."""


@dataclass(eq=False)
class SchemaNode:
    """The conditions that one schema object puts on a value. A node with `options` has no others."""

    path: str = ""
    types: frozenset[str] = TYPES
    scalar: Json = field(default_factory=dict)
    """The keywords for strings and numbers, and an `enum` of scalars, as llguidance takes them."""
    counts: dict[str, int] = field(default_factory=dict)
    properties: dict[str, "SchemaNode"] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    patterns: dict[str, "SchemaNode"] = field(default_factory=dict)
    additional: "SchemaNode | None" = None
    names: "SchemaNode | None" = None
    prefix: list["SchemaNode"] = field(default_factory=list)
    items: "SchemaNode | None" = None
    parts: list["SchemaNode"] = field(default_factory=list)
    """The value must fit all of these too."""
    options: list["SchemaNode"] = field(default_factory=list)
    exclusive: bool = False
    """The value must fit only one of the options."""
    lists_keys: bool = False
    """The schema lists the object's keys, so the model may write no others."""
    hides_keys: bool = False
    """A part that was left out may name more keys."""
    other_keys: list[str] = field(default_factory=list)
    """Keys that the value may have because another option of a union names them."""
    required_first: bool = False
    """An object begins with its required keys, which soon tell the options of a union apart."""

    @cached_property
    def constrains(self) -> bool:
        """Whether it has conditions of its own, apart from those of its `parts`."""
        return any(getattr(self, name) != getattr(_ANYTHING, name) for name in _CONDITIONS)


_ANYTHING = SchemaNode()
_CONDITIONS = [it.name for it in fields(SchemaNode) if it.name not in ("path", "parts")]


class SchemaReader:
    """Reads one schema. `warnings` says what was left out, and where."""

    def __init__(self, body: Mapping[str, Any], *, check_scalars: bool) -> None:
        """Without `check_scalars` reading is several times faster, but llguidance may refuse the result."""
        self._check_scalars = check_scalars
        self.warnings: list[str] = []
        self._body = body
        self._targets: dict[int, SchemaNode] = {}
        self._unread: list[tuple[SchemaNode, Any, Any]] = []
        self._errors: dict[str, str] = {}

    def read(self) -> SchemaNode:
        root = self._target(self._body, "#", None)
        while self._unread:  # A queue, since a chain of references can be of any length.
            node, schema, scope = self._unread.pop()
            node.parts.append(self._node(schema, node.path, scope))
        return root

    def warn(self, path: str, message: str) -> None:
        self.warnings.append(f"at {path[:200]}, {message}")

    def error_in(self, schema: Json) -> str:
        """Why llguidance cannot enforce a schema, or nothing."""
        rule = json_rule(schema)
        if rule not in self._errors:
            if len(self._errors) >= _MAX_CHECKS:
                raise ValueError(f"over {_MAX_CHECKS} of its parts must be checked one by one")
            self._errors[rule] = grammar_error(rule)
        return self._errors[rule]

    def allows_a_string(self, parts: Sequence[Json]) -> bool:
        """Whether some string may fit all the parts."""
        return "nsatisfiable" not in self.error_in({"type": "string", "allOf": list(parts)})

    def error_in_scalar(self, schema: Json) -> str:
        return self.error_in(schema) if self._check_scalars else ""

    def _target(self, schema: Any, path: str, scope: Any) -> SchemaNode:
        if id(schema) not in self._targets:
            self._targets[id(schema)] = node = SchemaNode(path)
            self._unread.append((node, schema, scope))
        return self._targets[id(schema)]

    def _node(self, schema: Any, path: str, scope: Any) -> SchemaNode:
        """`scope` resolves references within a subschema that has its own `$id`. None is the root's."""
        warn = partial(self.warn, path)
        schema = {"type": schema} if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            if not isinstance(schema, bool | None):
                warn("a schema must be an object")
            return SchemaNode(path, frozenset() if schema is False else TYPES)
        keywords = standard_keywords(schema, warn)
        if keywords.get("not") in ({}, True):  # zod writes this for `undefined`.
            return SchemaNode(path, frozenset())
        node = SchemaNode(path, keywords.get("type", TYPES), hides_keys=not _CONDITIONAL.isdisjoint(keywords))
        for keyword, value in list(keywords.items()):
            if keyword in _UNENFORCED:
                warn(f"{keyword} is not supported")
            elif keyword in _VALUE_CHECKS and not _VALUE_CHECKS[keyword](value):
                warn(f"{keyword} has a value of the wrong kind")
                del keywords[keyword]
        if isinstance(schema.get("$id"), str):
            scope = self._scope_within(schema, scope)

        def child(subschema: Any, *steps: object) -> SchemaNode:
            return self._node(subschema, "/".join(map(str, (path, *steps))), scope)

        self._read_children(node, keywords, child)
        self._read_scalar(node, keywords)
        if "$ref" in keywords:
            self._follow(node, keywords["$ref"], scope)
        if keywords.get("nullable") is True:
            return SchemaNode(path, options=[node, SchemaNode(path, frozenset({"null"}))])
        return node

    def _read_children(self, node: SchemaNode, keywords: Json, child: Callable[..., SchemaNode]) -> None:
        def each(keyword: str) -> list[SchemaNode]:
            return [child(it, keyword, number) for number, it in enumerate(keywords.get(keyword, ()))]

        node.counts = {keyword: keywords[keyword] for keyword in COUNTS if keyword in keywords}
        for least, most in (("minItems", "maxItems"), ("minProperties", "maxProperties")):
            if most in node.counts and node.counts.get(least, 0) > node.counts[most]:
                self.warn(node.path, f"{least} is over {most}")
                del node.counts[least], node.counts[most]
        node.required = keywords.get("required", [])
        for key, subschema in keywords.get("properties", {}).items():
            node.properties[key] = child(subschema, "properties", key)
        node.lists_keys = bool(node.properties)  # Empty `properties` is how people write "any object".
        for pattern, subschema in keywords.get("patternProperties", {}).items():
            error = self.error_in({"type": "string", "pattern": pattern})
            if error := error or grammar_error(search_regex(pattern)):
                self.warn(node.path, f"patternProperties cannot be enforced: {error}")
                keywords["additionalProperties"] = True
            else:
                node.patterns[pattern] = child(subschema, "patternProperties", pattern)
        if keywords.get("propertyNames") == {"type": "string"}:  # zod writes this for each record.
            del keywords["propertyNames"]
        node.additional, node.names, node.items = (
            child(keywords[keyword], keyword) if keyword in keywords else None
            for keyword in ("additionalProperties", "propertyNames", "items")
        )
        node.prefix, node.parts = each("prefixItems"), each("allOf")
        for keyword in ("anyOf", "oneOf"):
            if options := each(keyword):
                node.parts.append(SchemaNode(node.path, options=options, exclusive=keyword == "oneOf"))
        if any(isinstance(value, dict | list) for value in keywords.get("enum", ())):
            options = [child(_schema_of(value), "enum") for value in keywords.pop("enum")]
            node.parts.append(SchemaNode(node.path, options=options))

    def _read_scalar(self, node: SchemaNode, keywords: Json) -> None:
        scalar = {keyword: keywords[keyword] for keyword in _SCALAR_KEYWORDS if keyword in keywords}
        if isinstance(scalar.get("pattern"), str):
            scalar["pattern"] = safe_pattern(scalar["pattern"])
        if "enum" in scalar:
            node.types &= set(map(type_of, scalar["enum"]))
        types = scalar_types(node.types)

        def error(part: Json) -> str:
            return self.error_in_scalar({"type": types, **part}) if part and types else ""

        if error(scalar):
            scalar = {keyword: _clamp_bound(keyword, value) for keyword, value in scalar.items()}
        if error(scalar):
            kept: Json = {}
            for keyword, value in reversed(scalar.items()):
                if reason := error(kept | {keyword: value}):
                    self.warn(node.path, f"{keyword} cannot be enforced: {reason}")
                else:
                    kept[keyword] = value
            scalar = kept
        node.scalar = scalar

    def _follow(self, node: SchemaNode, reference: str, scope: Any) -> None:
        try:
            found = (scope or self._root_scope).lookup(reference)
        except (Unresolvable, *_MALFORMED):
            self.warn(node.path, f"the $ref {json.dumps(reference)[:200]} is not in the schema")
            node.hides_keys = True
        else:
            node.parts.append(self._target(found.contents, reference, found.resolver))

    def _scope_within(self, schema: Json, scope: Any) -> Any:
        """A pointer within a subschema that has an `$id` starts at that subschema, if it has definitions."""
        if schema.keys().isdisjoint({"$defs", "definitions"}):
            return scope
        try:
            return (scope or self._root_scope).lookup(schema["$id"]).resolver
        except (Unresolvable, *_MALFORMED):
            return scope

    @cached_property
    def _root_scope(self) -> Any:
        """Its registry has only this schema, and fetches nothing."""
        try:
            dialect = specification_with(str(self._body.get("$schema")), default=DRAFT202012)
            resource = dialect.create_resource(self._body)
            base = resource.id() or ""
            return Registry[Any]().with_resource(base, resource).crawl().resolver(base)
        except _MALFORMED:
            return Registry[Any]().resolver_with_root(Specification.OPAQUE.create_resource(self._body))


def scalar_types(types: frozenset[str]) -> list[str]:
    """As a schema's `type` has them, where a number may be an integer."""
    return sorted(types - {"array", "object", "integer" if "number" in types else ""})


def _clamp_bound(keyword: str, value: Any) -> Any:
    """Generators write a number type's whole range as its bounds, which is too wide for llguidance."""
    sign = BOUNDS.get(keyword, 0)
    return _MAX_BOUND * sign if isinstance(value, int | float) and value * sign > _MAX_BOUND else value


def _schema_of(value: Any) -> Json:
    """The schema that only this value fits."""
    if isinstance(value, dict):
        members = {key: {"enum": [item]} for key, item in value.items()}
        return {"type": "object", "properties": members, "required": [*value], "additionalProperties": False}
    if isinstance(value, list):
        prefix = [{"enum": [item]} for item in value]
        return {"type": "array", "prefixItems": prefix, "minItems": len(value), "items": False}
    return {"enum": [value]}
