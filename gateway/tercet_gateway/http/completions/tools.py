"""Reads a chat completion's `tools`, `tool_choice` and `response_format`."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from tercet_gateway.http.common import tools as rules
from tercet_gateway.http.common.body import Json, StrictModel, WarningModel, parse
from tercet_gateway.text.tools import JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.errors import RequestError, invalid


class _ChatFunction(WarningModel):
    """The `function` of a chat tool."""

    name: str
    description: str = ""
    parameters: rules.ArgumentsSchema = None
    strict: bool = False


class _ChatTool(WarningModel):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: Literal["function"] = "function"
    function: _ChatFunction
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)
    cache_control: object = None


class _ChatAllowedTools(StrictModel):
    """The tools that a `tool_choice` allows, and whether one must be called."""

    mode: Literal["auto", "required"]
    tools: list[_ChatTool] = Field(max_length=rules.MAX_TOOLS, fail_fast=True)


class _ChatAllowedChoice(StrictModel):
    """A `tool_choice` of the type `allowed_tools`."""

    type: str
    allowed_tools: _ChatAllowedTools


class _ChatJsonSchema(StrictModel):
    """The `json_schema` of a `response_format`."""

    body: dict[str, Any] = Field(default_factory=rules.ANY_OBJECT.copy, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = False


class ResponseFormat(StrictModel):
    """The `response_format` of a chat completion."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _ChatJsonSchema | None = None

    def to_schema(self) -> JsonSchema | None:
        given, param = self.json_schema, "response_format.json_schema"
        if self.type == "json_schema":
            if given is None:
                raise invalid("response_format needs json_schema", param)
            return JsonSchema(given.body, f"{param}.schema", given.strict)
        if given:
            raise invalid(f"{param} needs the type json_schema", param)
        return JsonSchema(rules.ANY_OBJECT, "response_format") if self.type == "json_object" else None


def read_tools(given: Sequence[Json], warnings: list[str]) -> Sequence[ToolDefinition]:
    tools, errors = [], []
    for index, fields in enumerate(given):
        param = f"tools[{index}]"
        try:
            tool = parse(_ChatTool, fields, param)
        except RequestError as error:
            if error.param == f"{param}.type":
                raise  # A wrong type fails the request, while other faults only skip the tool.
            errors.append(error)
            continue
        it = tool.function
        tool.warn_of_unknown(param, warnings)
        it.warn_of_unknown(f"{param}.function", warnings)
        if "direct" in tool.allowed_callers:
            where = f"{param}.function.parameters"
            tools.append(rules.function_tool(it.name, it.description, it.parameters, where, it.strict))
        else:
            warnings.append(f"{param} is left out, since its allowed_callers lacks direct")
    return rules.usable_tools(tools, warnings, errors)


def read_choice(given: object, tools: Sequence[ToolDefinition], *, parallel: bool) -> ToolChoice:
    mode, names = rules.openai_choice_mode(given), None
    if mode == "forced":
        return rules.make_tool_choice(tools, mode, [parse(_ChatTool, given, "tool_choice").function.name])
    if mode == "allowed_tools":
        allowed = parse(_ChatAllowedChoice, given, "tool_choice").allowed_tools
        mode, names = allowed.mode, [it.function.name for it in allowed.tools]
    return rules.make_tool_choice(tools, mode, names, parallel=parallel)
