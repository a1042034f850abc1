"""Reads a request's `tools` and `tool_choice`."""

import json
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from tercet_gateway.http.common import tools as rules
from tercet_gateway.http.common.body import Json, StrictModel, WarningModel, parse, parse_field
from tercet_gateway.text.tools import ToolChoice, ToolDefinition
from tercet_gateway.types.errors import RequestError, invalid, quoted, unsupported


class _AnthropicTool(WarningModel):
    """A tool that the client defines and runs."""

    type: str = "custom"
    name: str
    description: str = ""
    input_schema: rules.ArgumentsSchema = None
    input_examples: list[Json] = Field(default_factory=list, fail_fast=True)
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)
    cache_control: object = None
    eager_input_streaming: bool = True


class AnthropicToolChoice(StrictModel):
    """The `tool_choice` of a request."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class AnthropicToolSet:
    """A request's tools. Its history can load deferred tools, and add or remove others."""

    def __init__(self, given: Sequence[Json], warnings: list[str]) -> None:
        self._warnings = warnings
        self._deferred: set[str] = set()
        self._removed: set[str] = set()
        self._lacks_search = False
        tools = [self._read(fields, f"tools[{index}]") for index, fields in enumerate(given)]
        read = [it for it in tools if isinstance(it, ToolDefinition)]
        errors = [it for it in tools if isinstance(it, RequestError)]
        self._tools = {tool.name: tool for tool in rules.usable_tools(read, warnings, errors)}

    def define(self, fields: Json, param: str) -> None:
        """The definition replaces any earlier one of that name, even if the model may not call it."""
        tool = self._read(fields, param)
        if isinstance(tool, ToolDefinition):
            self._tools[tool.name] = tool
            self.add(tool.name)
            return
        if tool:
            self._warnings.append(rules.skipped_tool_warning(tool))
        if isinstance(name := fields.get("name"), str):
            self._tools.pop(name, None)

    def load(self, name: str) -> bool:
        """Offers a deferred tool that a search has found. Returns False if it was removed: it stays so."""
        self._deferred.discard(name)
        return name not in self._removed

    def add(self, name: str) -> None:
        self._deferred.discard(name)
        self._removed.discard(name)

    def remove(self, name: str) -> None:
        self._removed.add(name)

    def offer(self, choice: AnthropicToolChoice) -> tuple[Sequence[ToolDefinition], ToolChoice]:
        """Tools that only a hosted search could find are offered from the start."""
        hidden = self._removed | (set() if self._lacks_search else self._deferred - {choice.name})
        visible = [tool for name, tool in self._tools.items() if name not in hidden]
        tools = rules.usable_tools(visible, self._warnings)
        if choice.type != "tool":
            mode = "required" if choice.type == "any" else choice.type
            return tools, rules.make_tool_choice(tools, mode, parallel=not choice.disable_parallel_tool_use)
        if choice.name is None:
            raise invalid("tool_choice.name is required with the type tool", "tool_choice.name")
        return tools, rules.make_tool_choice(tools, "forced", [choice.name])

    def _read(self, fields: Json, param: str) -> ToolDefinition | RequestError | None:
        """Returns the error of a faulty definition, but raises one for a type that the pool lacks."""
        kind = parse_field("type", str, fields, param, "custom")
        if kind.startswith("tool_search"):
            self._warnings.append(f"{param}: there is no hosted tool search, so deferred tools are offered")
            self._lacks_search = True
            return None
        if kind != "custom":
            message = f"{param}: this pool has no tool of type {quoted(kind)}"
            raise unsupported(f"{message}; leave it out, or define it with input_schema", param)
        try:
            given = parse(_AnthropicTool, fields, param)
        except RequestError as error:
            return error
        given.warn_of_unknown(param, self._warnings)
        if "direct" not in given.allowed_callers:
            self._warnings.append(f"{param} is left out, since its allowed_callers lacks direct")
            return None
        if given.defer_loading:
            self._deferred.add(given.name)
        examples = (f"\nExample: {json.dumps(it, ensure_ascii=False)}" for it in given.input_examples)
        description, where = given.description + "".join(examples), f"{param}.input_schema"
        return rules.function_tool(given.name, description, given.input_schema, where, given.strict)
