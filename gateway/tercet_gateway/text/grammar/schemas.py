"""Compiles a client's JSON schema into grammar rules, with a warning or an error if it cannot."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tercet_gateway.text.grammar.lark import grammar_error
from tercet_gateway.text.grammar.notation import JSON, Syntax
from tercet_gateway.text.grammar.scalar_rules import ScalarError
from tercet_gateway.text.grammar.schema_reader import SchemaReader
from tercet_gateway.text.grammar.schema_rules import SchemaRuleWriter
from tercet_gateway.text.grammar.value_types import SchemaTypes
from tercet_gateway.text.tools import JsonSchema, ValueTypes
from tercet_gateway.types.errors import invalid

MAX_SCHEMA_CHARACTERS = 1 << 20
MAX_SCHEMA_DEPTH = 100
"""In levels of JSON."""
_MAX_CACHED_CHARACTERS = 16_384
_MAX_REASONS = 3


class CompiledSchema(NamedTuple):
    """A schema's Lark rules, and a warning if they enforce only part of it."""

    text: str
    """The start rule's name, then one rule on each line. Equal names mean equal rules, across schemas."""
    warning: str | None
    types: ValueTypes


def compile_schema(schema: JsonSchema, *, arguments: bool = False, syntax: Syntax = JSON) -> CompiledSchema:
    """A tool's `arguments` are always an object. Raises RequestError. It can be slow, so use a thread."""
    text = json.dumps(schema.body)
    if excess := _excess(text, schema.body):
        if not schema.from_server:
            raise invalid(f"{schema.param} {excess}", schema.param)
        return _any_object(syntax, f"{schema.param} {excess}")
    compiler = _compile_cached if len(text) <= _MAX_CACHED_CHARACTERS else _compile
    try:
        compiled = compiler(text, schema.strict, arguments, syntax)
    except ValueError as error:
        message = f"{schema.param} cannot be enforced: {error}"
        if schema.strict or not arguments:
            raise invalid(message, schema.param) from None
        return _any_object(syntax, f"{message}, so the tool takes any object")
    reasons = compiled.warning
    return compiled._replace(warning=reasons and f"{schema.param} is enforced only in part: {reasons}")


def _any_object(syntax: Syntax, warning: str) -> CompiledSchema:
    return _compile_cached("{}", False, True, syntax)._replace(warning=warning)


def _excess(text: str, body: object) -> str:
    """The limit that a schema is over, or nothing."""
    if len(text) > MAX_SCHEMA_CHARACTERS:
        return f"is over {MAX_SCHEMA_CHARACTERS >> 20} MiB"
    return f"is nested over {MAX_SCHEMA_DEPTH} levels deep" if _deeper_than(MAX_SCHEMA_DEPTH, body) else ""


def _deeper_than(levels: int, node: object) -> bool:
    if not isinstance(node, Mapping | list):
        return False
    children = node.values() if isinstance(node, Mapping) else node
    return not levels or any(_deeper_than(levels - 1, child) for child in children)


def _compile(
    text: str, strict: bool, arguments: bool, syntax: Syntax, check_scalars: bool = False
) -> CompiledSchema:
    """Raises ValueError if nothing can be enforced, or if a strict schema can be only in part."""
    body = json.loads(text)
    reader = SchemaReader(body, check_scalars=check_scalars)
    root, takes_none = reader.read(), body.get("properties") in ({}, [])
    writer = SchemaRuleWriter(reader, f"{arguments} {text}", syntax, in_order=strict)
    try:
        start = writer.arguments(root, takes_none=takes_none) if arguments else writer.value([root])
    except ScalarError:
        if check_scalars:
            raise
        return _compile(text, strict, arguments, syntax, check_scalars=True)
    if start is None:
        raise ValueError("no object fits it" if arguments else "no value fits it")
    if strict and reader.warnings:
        raise ValueError(reader.warnings[0])
    rules = [f"{name}: {rule}" for name, rule in writer.rules.items()]
    if error := grammar_error(start, rules):
        if not check_scalars:
            return _compile(text, strict, arguments, syntax, check_scalars=True)
        raise ValueError(error)
    reasons = list(dict.fromkeys([*reader.warnings, *writer.notes]))
    more = f", and {len(reasons) - _MAX_REASONS} more" if len(reasons) > _MAX_REASONS else ""
    warning = ", and ".join(reasons[:_MAX_REASONS]) + more or None
    return CompiledSchema("\n".join([start, *rules]), warning, SchemaTypes(root if syntax.tags else None))


_compile_cached = lru_cache(1024)(_compile)
