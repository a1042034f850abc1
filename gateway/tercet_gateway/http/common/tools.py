"""The rules for tool definitions and `tool_choice` that hold in every API."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from tercet_gateway.text.grammar.dialects import parse_quoted
from tercet_gateway.text.tools import MAX_PARALLEL_CALLS, JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.errors import RequestError, invalid, quoted

MAX_TOOLS = 512
MAX_NAME_CHARACTERS = 128
NO_PARAMETERS = {"type": "object", "properties": {}}
ANY_OBJECT = {"type": "object"}
_NAME = re.compile(rf'[^"\\<>\[\]\x00-\x1f]{{1,{MAX_NAME_CHARACTERS}}}')
"""A name needs no escape in JSON, and cannot spell a control token or a tool call's markers."""
_NAME_RULE = (
    f"must have 1 to {MAX_NAME_CHARACTERS} characters, "
    "with no double quote, backslash, control character, or square or angle bracket"
)

_SCHEMA_NAMES = AliasChoices("parameters", "input_schema", "inputSchema")
ArgumentsSchema = Annotated[Any, Field(validation_alias=_SCHEMA_NAMES)]
"""A tool's schema, under OpenAI's, Anthropic's or MCP's name. Clients that convert tools mix them up."""


def usable_tools(
    tools: Sequence[ToolDefinition], warnings: list[str], errors: Sequence[RequestError] = ()
) -> Sequence[ToolDefinition]:
    """Skips faulty tools with a warning, so that one does not fail a request. Raises if no tool is left.

    `errors` has the error of each definition that could not be read. Of two with one name, the later wins.
    """
    check_tool_count(len(tools))
    by_name: dict[str, ToolDefinition] = {}
    errors = list(errors)
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            errors.append(invalid(f"the tool name {quoted(tool.name)} {_NAME_RULE}", "tools"))
            continue
        if tool.name in by_name:
            warnings.append(duplicate_tool_warning(tool.name))
        by_name[tool.name] = tool
    if errors and not by_name:
        raise errors[0]
    warnings += map(skipped_tool_warning, errors)
    return list(by_name.values())


def check_tool_count(count: int) -> None:
    if count > MAX_TOOLS:
        raise invalid(f"there are {count} tools, and the limit is {MAX_TOOLS}", "tools")


def skipped_tool_warning(error: RequestError) -> str:
    return f"{error}, so the tool is left out"


def duplicate_tool_warning(name: str) -> str:
    return f"two tools are named {quoted(name)}, and only the later one is offered"


def function_tool(name: str, description: str, schema: object, param: str, strict: bool) -> ToolDefinition:
    """`schema` may be any JSON. Some clients send it as a string, and PHP an empty one as `[]`."""
    body = parse_quoted(schema) or NO_PARAMETERS
    # A value that is no schema goes into `allOf`, where it is reported like any invalid subschema.
    body = body if isinstance(body, dict) else NO_PARAMETERS | {"additionalProperties": True, "allOf": [body]}
    return ToolDefinition(name, description, JsonSchema(body, param, strict))


def openai_choice_mode(choice: object) -> str:
    """Classifies the `tool_choice` of either OpenAI API: none, auto, required, allowed_tools or forced."""
    if isinstance(choice, dict):
        return "allowed_tools" if choice.get("type") == "allowed_tools" else "forced"
    if choice not in ("none", "auto", "required"):
        raise invalid("tool_choice must be none, auto, required or an object", "tool_choice")
    return str(choice)


def make_tool_choice(
    tools: Sequence[ToolDefinition], mode: str, names: Iterable[str] | None = None, *, parallel: bool = True
) -> ToolChoice:
    """`mode` is none, auto, required, or `forced` for exactly one call of a tool in `names`."""
    allowed = frozenset() if mode == "none" else None if names is None else frozenset(names)
    if unknown := sorted((allowed or set()) - {tool.name for tool in tools}):
        raise invalid(f"tool_choice names {quoted(unknown[0])}, which is not among the tools", "tool_choice")
    required = mode in ("required", "forced")
    if required and not (tools if allowed is None else allowed):
        raise invalid("tool_choice requires a call, but there is no tool to call", "tool_choice")
    return ToolChoice(allowed, required, MAX_PARALLEL_CALLS if parallel else 1, forced=mode == "forced")
