"""Puts a tool's schema into its description where a chat template fails on it, or leaves out a part."""

import json
from collections.abc import Mapping
from typing import Any

from tercet_gateway.text.prompt.probes import KEYS, NAMES, USER
from tercet_gateway.text.prompt.template import ChatTemplate
from tercet_gateway.text.tools import JsonSchema, ToolDefinition

_Json = Mapping[str, Any]


def shows_definitions(template: ChatTemplate) -> bool:
    """gpt-oss's and Gemma 4's do not follow `$ref`, so the model would have to guess the keys behind one."""
    schema = {
        "type": "object",
        "properties": {KEYS[0]: {"$ref": "#/$defs/it"}},
        "$defs": {"it": {"type": "object", "properties": {KEYS[1]: {"type": "string"}}}},
    }
    tool = ToolDefinition(NAMES[0], "A tool.", JsonSchema(schema, "")).for_template()
    text = template.probe([USER], [tool])
    return text is None or KEYS[1] in text  # `renderable` deals with a template that fails.


def with_definitions_described(tool: _Json) -> _Json:
    schema = tool["function"]["parameters"]
    return _described(tool, schema) if schema.get("$defs") or schema.get("definitions") else tool


def renderable(template: ChatTemplate, tool: _Json) -> _Json:
    if template.probe([USER], [tool]) is not None:
        return tool
    return _described(tool, {"type": "object", "properties": {}})


def _described(tool: _Json, shown: _Json) -> _Json:
    function = tool["function"]
    note = f"\nIts arguments must fit this schema: {json.dumps(function['parameters'], ensure_ascii=False)}"
    description = function["description"].removesuffix(note) + note
    return ToolDefinition(function["name"], description, JsonSchema(shown, "")).for_template()
