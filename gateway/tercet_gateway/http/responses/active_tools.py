"""Works out which tools are active at the end of a request's input.

`tools` gives the first set. Input items then load deferred tools, and add, remove or replace tools.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any

from pydantic import Field

from tercet_gateway.http.common.body import Json, LenientModel, StrictModel, parse
from tercet_gateway.http.common.tools import MAX_TOOLS, duplicate_tool_warning
from tercet_gateway.http.responses.tool_definitions import SEARCH, ClientTool, DefinedTool, ToolId, read_tool
from tercet_gateway.types.errors import invalid, quoted, unsupported

MAX_TOOL_CHANGES = 20_000
"""How often a request may define a tool or turn one on or off."""


class ToolReference(StrictModel):
    """Names a tool, a namespace, an MCP server or one of its tools."""

    type: str
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None

    def selects(self, tool: ToolId) -> bool:
        if self.type == "namespace":
            return tool.kind != "mcp" and tool.group is not None and tool.group == self.name
        group = self.server_label or self.namespace
        return tool.kind == self.type and self.name in (None, tool.name) and group in (None, tool.group)

    def __str__(self) -> str:
        return quoted(self.name or self.server_label or self.type)


class _ToolEntry(StrictModel):
    """A tool to turn on: a new definition, or a reference to an earlier one."""

    definition: Json | None = None
    reference: ToolReference | None = None


class _ToolUpdate(StrictModel):
    """The `tools` of a `configuration_update` item."""

    add: list[_ToolEntry] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    remove: list[ToolReference] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    replace: list[_ToolEntry] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)


class _ToolsItem(LenientModel):
    """An input item that has tool definitions."""

    tools: list[Json] = Field(max_length=MAX_TOOLS, fail_fast=True)


def is_web_search(kind: object) -> bool:
    return isinstance(kind, str) and kind.startswith("web_search")


class ActiveTools:
    """The tools that a request defines, and which of them the model may use now."""

    def __init__(self, tools: Sequence[Json], items: Sequence[Any], warnings: list[str]) -> None:
        """Raises RequestError."""
        self._warnings = warnings
        self._defined: dict[ToolId, DefinedTool] = {}
        self._by_reference: dict[tuple[str, str | None], dict[ToolId, None]] = defaultdict(dict)
        self._active: dict[ToolId, bool] = {}
        self._server_tools: dict[str | None, dict[str, bool]] = defaultdict(dict)
        """By a server's label, the tools that were turned on or off by name. That overrides `_active`."""
        self._removal_params: dict[tuple[str | None, str], str] = {}
        self._deferred: set[ToolId] = set()
        self._hosted_searches: dict[str, str] = {}
        """The hosted searches that the request asks for, by type, each with its path in the request."""
        self._changes = 0
        for index, fields in enumerate(tools):
            self._define(fields, f"tools[{index}]", may_redefine=False)
        for index, item in enumerate(items):
            if isinstance(item, dict):
                self._apply_item(item, f"input[{index}]")
        self._drop_hosted_searches()
        if any(isinstance(it.fields, ClientTool) and it.fields.is_async for it in self.definitions()):
            warnings.append("async has no effect: a response ends with the calls of the client's tools")

    def definitions(self) -> list[DefinedTool]:
        """Returns the active tools in order of first definition, so that the prompt's prefix is stable."""
        direct = (it for it in self._defined.values() if "direct" in it.fields.allowed_callers)
        return [it for it in direct if self._is_active(it.id)]

    def has_server_tool(self, server: ToolId, name: str) -> bool:
        return self._server_tools[server.group].get(name, self._active.get(server, False))

    def check_removals(self, server: ToolId, listed: Container[str]) -> None:
        """Raises RequestError if a tool was removed by a name that the server does not list."""
        for name, on in self._server_tools[server.group].items():
            if not on and name not in listed:
                param = self._removal_params[server.group, name]
                raise invalid(f"{param} names {quoted(name)}, which its MCP server does not list", param)

    def _is_active(self, tool: ToolId) -> bool:
        in_part = tool.kind == "mcp" and any(self._server_tools[tool.group].values())
        return in_part or self._active.get(tool, False)

    def _apply_item(self, item: Json, param: str) -> None:
        match kind := item.get("type"):
            case "additional_tools" | "tool_search_output":
                for number, fields in enumerate(parse(_ToolsItem, item, param).tools):
                    self._define(fields, f"{param}.tools[{number}]", from_search=kind == "tool_search_output")
            case "configuration_update" if item.get("tools") is not None:
                self._update(parse(_ToolUpdate, item["tools"], f"{param}.tools"), f"{param}.tools")

    def _update(self, update: _ToolUpdate, param: str) -> None:
        """Removal comes last, so a tool that is both added and removed is off."""
        if update.replace is not None:
            if update.add or update.remove:
                raise invalid(f"{param}.replace cannot be used with add or remove", f"{param}.replace")
            for state in (self._active, self._server_tools, self._deferred, self._hosted_searches):
                state.clear()
        field = "add" if update.replace is None else "replace"
        for number, entry in enumerate(update.replace or update.add):
            place = f"{param}.{field}[{number}]"
            if entry.reference and entry.definition is None:
                self._set_active(entry.reference, f"{place}.reference", on=True)
            elif entry.definition is not None and not entry.reference:
                self._define(entry.definition, f"{place}.definition")
            else:
                raise invalid(f"{place} must have either a definition or a reference", place)
        for number, reference in enumerate(update.remove):
            self._set_active(reference, f"{param}.remove[{number}]", on=False)

    def _define(
        self, fields: Json, param: str, *, may_redefine: bool = True, from_search: bool = False
    ) -> None:
        """A later definition replaces an earlier one. Without `may_redefine`, that is reported."""
        kind = fields.get("type")
        if is_web_search(kind) or (kind == "tool_search" and fields.get("execution") != "client"):
            self._hosted_searches[str(kind)] = param
            return
        for tool in read_tool(fields, param):
            self._count_change(param)
            repeated = tool.id in self._defined and not may_redefine
            if isinstance(tool.fields, ClientTool):
                tool.fields.warn_of_unknown(tool.param, self._warnings)
                if repeated:
                    self._warnings.append(duplicate_tool_warning(tool.id.name))
            elif repeated:  # The two could disagree on what may run without approval.
                raise invalid(f"two tools are named {quoted(tool.id.name or str(tool.id.group))}", "tools")
            self._defined[tool.id] = tool
            for key in _reference_keys(tool.id):
                self._by_reference[key][tool.id] = None
            if tool.fields.defer_loading and not from_search and not self._active.get(tool.id):
                self._deferred.add(tool.id)
            else:
                self._deferred.discard(tool.id)
                self._active[tool.id] = True

    def _set_active(self, reference: ToolReference, param: str, *, on: bool) -> None:
        kind, label = reference.type, reference.server_label
        tools = self._referred_to(reference, param)
        if not tools and (is_web_search(kind) or kind == "tool_search"):
            self._hosted_searches.pop(kind, None)
            self._hosted_searches |= {kind: param} if on else {}
        elif not tools:  # A misspelt name must not leave the tool that was meant in use.
            raise invalid(f"{param} names {reference}, which no earlier tool defines", param)
        elif kind == "mcp" and reference.name is not None:
            self._server_tools[label][reference.name] = on
            self._removal_params[label, reference.name] = param
        else:
            if kind == "mcp":
                self._server_tools[label].clear()
            self._deferred.difference_update(tools)
            self._active |= dict.fromkeys(tools, on)

    def _referred_to(self, reference: ToolReference, param: str) -> list[ToolId]:
        key = reference.type, reference.server_label if reference.type == "mcp" else reference.name
        tools = list(self._by_reference.get(key, ()))
        self._count_change(param, len(tools))
        if reference.type not in ("function", "custom"):
            return tools
        exact = [it for it in tools if it.group == reference.namespace]
        return exact if exact or reference.namespace else tools

    def _count_change(self, param: str, count: int = 1) -> None:
        self._changes += count
        if self._changes > MAX_TOOL_CHANGES:
            raise invalid(f"tools are defined, added or removed over {MAX_TOOL_CHANGES:,} times", param)

    def _drop_hosted_searches(self) -> None:
        """Codex adds `web_search` to its own tools by default, so beside other tools it is only a warning."""
        if "tool_search" in self._hosted_searches:
            self._active |= dict.fromkeys(self._deferred, True)
        elif self._deferred and not self._active.get(SEARCH):
            self._warnings.append("tools with defer_loading are left out, and no tool_search can load them")
        for kind, param in self._hosted_searches.items():
            reason = f"this pool has no tool of type {quoted(kind)}"
            if kind == "tool_search":
                self._warnings.append(f"{param} is left out, and deferred tools are loaded at once: {reason}")
            elif self.definitions():
                self._warnings.append(f"{param} is left out: {reason}")
            else:
                raise unsupported(f"{reason}; leave {param} out", f"{param}.type")


def _reference_keys(tool: ToolId) -> Iterable[tuple[str, str | None]]:
    """The type and the name of each reference that may select this tool."""
    if tool.kind == "mcp":
        return [("mcp", tool.group)]
    if tool.kind in ("function", "custom"):
        return [(tool.kind, tool.name), *([("namespace", tool.group)] if tool.group is not None else [])]
    return [(tool.kind, None)]
