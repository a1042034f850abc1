"""Reads a request's tool definitions. Each type of tool, and each field, is honoured or refused."""

import json
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field, InstanceOf

from tercet_gateway.http.common.body import Json, StrictModel, WarningModel, parse, parse_field
from tercet_gateway.http.common.tools import MAX_TOOLS, ArgumentsSchema, check_tool_count, function_tool
from tercet_gateway.text.grammar.lark_pattern import lark_to_regex
from tercet_gateway.text.tools import JsonSchema, ToolDefinition
from tercet_gateway.types.errors import RequestError, invalid, quoted, unsupported
from tercet_gateway.types.tools import PYTHON, ToolInfo

MAX_LARK_CHARACTERS = 1 << 16
"""For all the Lark grammars of a request, since they are translated on the event loop."""


class ToolId(NamedTuple):
    """A tool as the client knows it. An MCP server as a whole has an empty `name`."""

    kind: Literal["function", "custom", "tool_search", "code_interpreter", "mcp"]
    name: str
    group: str | None = None
    """Its namespace, or its server's label."""


SEARCH = ToolId("tool_search", "tool_search")
"""The client's search among tools that it has held back. What it finds comes in the history."""
CODE = ToolId("code_interpreter", PYTHON)


class _ToolBase(StrictModel):
    """The fields that several types of tool have."""

    type: str
    allowed_callers: list[Literal["direct", "programmatic"]] = Field(["direct"], fail_fast=True)
    defer_loading: bool = False


class ClientTool(_ToolBase, WarningModel):
    """A tool whose calls go back to the client."""

    name: str
    description: str = ""
    is_async: bool = Field(False, alias="async")

    def tool(self, param: str) -> ToolDefinition:
        raise NotImplementedError


class _FunctionTool(ClientTool):
    """A client's tool that takes a JSON object."""

    parameters: ArgumentsSchema = None
    strict: bool = False
    output_schema: Json | None = None

    def tool(self, param: str) -> ToolDefinition:
        returns = f"\nIts result is JSON of this schema: {json.dumps(self.output_schema)}"
        description = self.description + (returns if self.output_schema else "")
        return function_tool(self.name, description, self.parameters, f"{param}.parameters", self.strict)


class _SearchTool(_FunctionTool):
    """The client's search for more tools."""

    name: str = SEARCH.name
    execution: Literal["client"]


def _one_string(**keywords: str) -> Json:
    return {"type": "object", "properties": {"input": {"type": "string", **keywords}}, "required": ["input"]}


class _GrammarTool(ToolDefinition):
    """A tool whose description has its grammar, so the model is not shown the pattern as well."""

    def for_template(self) -> Json:
        return ToolDefinition(self.name, self.description, JsonSchema(_one_string(), "")).for_template()


class CustomFormat(StrictModel):
    """The `format` of a custom tool. The model sees a function of one string that must fit the grammar."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    def tool(self, name: str, description: str, param: str) -> ToolDefinition:
        if self.type == "text" and self.definition is None:
            return ToolDefinition(name, description, JsonSchema(_one_string(), param, strict=True))
        if self.type == "text" or self.syntax is None or self.definition is None:
            raise invalid(f'{param} needs "type": "grammar", a syntax and a definition', param)
        try:
            pattern = lark_to_regex(self.definition) if self.syntax == "lark" else self.definition
        except ValueError as error:
            raise unsupported(f"{param} cannot be enforced: {error}", f"{param}.definition") from None
        schema = JsonSchema(_one_string(pattern=f"^(?:{pattern})$"), param, strict=True)
        description += f"\nThe input must fit this grammar:\n{self.definition}"
        return _GrammarTool(name, description, schema)


class CustomTool(ClientTool):
    """A client's tool that takes one string."""

    format: CustomFormat = CustomFormat()

    def tool(self, param: str) -> ToolDefinition:
        return self.format.tool(self.name, self.description, f"{param}.format")


class _UnreadableTool(ClientTool):
    """A client's tool whose definition has a fault. It keeps its name, since later items may refer to it."""

    error: InstanceOf[RequestError]

    def tool(self, param: str) -> ToolDefinition:
        raise self.error


class _ToolNamespace(StrictModel):
    """A named group of the client's tools."""

    type: str
    name: str
    description: str = ""
    tools: list[Json] = Field(max_length=MAX_TOOLS, fail_fast=True)


class McpToolFilter(StrictModel):
    """Selects the tools of an MCP server that meet all its conditions."""

    tool_names: Annotated[frozenset[str], Field(strict=False, fail_fast=True)] | None = None
    read_only: bool | None = None

    def matches(self, tool: ToolInfo) -> bool:
        read_only = (tool.annotations or {}).get("readOnlyHint") is True
        named = self.tool_names is None or tool.name in self.tool_names
        return named and self.read_only in (None, read_only)


class _ApprovalRule(StrictModel):
    """The tools that always need approval, and those that never do."""

    always: McpToolFilter = McpToolFilter()
    never: McpToolFilter = McpToolFilter()

    def waives(self, tool: ToolInfo) -> bool:
        """A filter with no condition selects nothing here, so that `{"never": {}}` waives nothing."""
        always, never = (bool(it.model_fields_set) and it.matches(tool) for it in (self.always, self.never))
        return never and not always


def _names_as_filter(value: object) -> object:
    return {"tool_names": value} if isinstance(value, list) else value


def _word_as_rule(value: object) -> object:
    if value not in ("always", "never") and not isinstance(value, dict):
        raise ValueError('must be "always", "never" or an object')
    return {"always": {}} if value == "always" else None if value == "never" else value


class McpServerTool(_ToolBase):
    """An MCP server of the manifest, and what the request lets its tools do."""

    server_label: str
    server_url: str | None = None
    server_description: str = ""
    allowed_tools: Annotated[McpToolFilter, BeforeValidator(_names_as_filter)] = McpToolFilter()
    require_approval: Annotated[_ApprovalRule | None, BeforeValidator(_word_as_rule)] = _ApprovalRule()
    """None stands for "never". A null in the request is an absent field, and so asks for approval."""
    authorization: str | None = None
    headers: Json | None = None

    def needs_approval(self, tool: ToolInfo) -> bool:
        return self.require_approval is not None and not self.require_approval.waives(tool)


class _CodeContainer(StrictModel):
    """The `container` of a `code_interpreter` tool."""

    type: Literal["auto"] = "auto"
    file_ids: list[str] = Field(default_factory=list, fail_fast=True)
    memory_limit: str | None = None
    network_policy: Json = Field(default_factory=lambda: {"type": "disabled"})


class CodeTool(_ToolBase):
    """A `code_interpreter` tool, which runs the pool's Python."""

    container: object = Field(default_factory=dict)


class DefinedTool(NamedTuple):
    """One tool, or one MCP server, with its place in the request."""

    id: ToolId
    fields: ClientTool | McpServerTool | CodeTool
    param: str
    group_description: str = ""
    """The description of its namespace or server."""


def read_tool(fields: Json, param: str) -> list[DefinedTool]:
    """Returns one tool, or all the tools of a namespace. Raises RequestError."""
    match kind := parse_field("type", str, fields, param):
        case "function" | "custom":
            return [_client_tool(fields, param, None)]
        case "namespace":
            space = parse(_ToolNamespace, fields, param)
            return [_client_tool(it, f"{param}.tools[{at}]", space) for at, it in enumerate(space.tools)]
        case "tool_search":
            return [DefinedTool(SEARCH, parse(_SearchTool, fields, param), param)]
        case "code_interpreter":
            code = parse(CodeTool, fields, param)
            _check_container(code.container, f"{param}.container")
            return [DefinedTool(CODE, code, param)]
        case "mcp":
            _check_no_credentials(fields, param)
            server = parse(McpServerTool, fields, param)
            server_id = ToolId("mcp", "", server.server_label)
            return [DefinedTool(server_id, server, param, server.server_description)]
    raise unsupported(f"this pool has no tool of type {quoted(kind)}; leave {param} out", f"{param}.type")


def check_size(tools: list[DefinedTool]) -> None:
    check_tool_count(len(tools))
    formats = (it.fields.format for it in tools if isinstance(it.fields, CustomTool))
    if sum(len(it.definition or "") for it in formats if it.syntax == "lark") > MAX_LARK_CHARACTERS:
        message = f"the tools' Lark grammars together are over {MAX_LARK_CHARACTERS:,} characters"
        raise invalid(message, "tools")


def _client_tool(fields: Json, param: str, space: _ToolNamespace | None) -> DefinedTool:
    kind = parse_field("type", str, fields, param)
    if kind not in ("function", "custom"):
        raise unsupported(f"a namespace cannot hold a tool of type {quoted(kind)}", f"{param}.type")
    tool: ClientTool
    try:
        tool = parse(CustomTool, fields, param) if kind == "custom" else parse(_FunctionTool, fields, param)
    except RequestError as error:
        name = fields.get("name")
        tool = _UnreadableTool(type=kind, name=name if isinstance(name, str) else param, error=error)
    tool_id = ToolId("custom" if kind == "custom" else "function", tool.name, space.name if space else None)
    return DefinedTool(tool_id, tool, param, space.description if space else "")


def _check_no_credentials(fields: Json, param: str) -> None:
    """A client may not choose where a tool worker connects, or with which credentials."""
    for name in ("authorization", "headers", "connector_id", "tunnel_id"):
        if fields.get(name):
            message = f"{name} cannot be sent; the manifest has the servers and their credentials"
            raise unsupported(message, f"{param}.{name}")


def _check_container(given: object, param: str) -> None:
    if isinstance(given, str) or (container := parse(_CodeContainer, given, param)).file_ids:
        raise unsupported('containers and files are not stored; send "container": {"type": "auto"}', param)
    if container.memory_limit:
        message = "memory_limit cannot be sent; the manifest's tools.sandbox.memory sets it"
        raise unsupported(message, f"{param}.memory_limit")
    if container.network_policy != {"type": "disabled"}:
        message = 'the sandbox has no network, so network_policy can only be {"type": "disabled"}'
        raise unsupported(message, f"{param}.network_policy")
