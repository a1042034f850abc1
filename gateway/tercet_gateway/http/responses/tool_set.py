"""Offers a request's tools to the model, each as a function under its own name unless that is taken."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from tercet_gateway.agent.executor import HostedTool
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.http.common import tools as rules
from tercet_gateway.http.common.body import LenientModel, StrictModel, parse
from tercet_gateway.http.responses import tool_definitions
from tercet_gateway.http.responses.active_tools import ActiveTools, ToolReference, is_web_search
from tercet_gateway.http.responses.tool_definitions import ClientTool, DefinedTool, McpServerTool, ToolId
from tercet_gateway.text.tools import JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.errors import RequestError, invalid, quoted, unsupported
from tercet_gateway.types.tools import BUILT_IN, PYTHON, ToolInfo, ToolListResult

_ODD_CHARACTERS = re.compile(r"[^-A-Za-z0-9_.:/]")


class _ChosenTool(ToolReference, LenientModel):
    """A tool that `tool_choice` names. Clients also send its whole definition there."""


class _ResponseAllowedTools(StrictModel):
    """A `tool_choice` of the type `allowed_tools`."""

    type: str
    mode: Literal["auto", "required"]
    tools: list[_ChosenTool] = Field(max_length=rules.MAX_TOOLS, fail_fast=True)


class _OfferedTool(NamedTuple):
    """A tool for the model, before it has its final name."""

    id: ToolId
    tool: ToolDefinition
    group_description: str
    target: HostedTool | None = None
    needs_approval: bool = False


class ToolSet:
    """A response's tools: those that the client runs, and those that the pool runs. Call `open` first."""

    def __init__(self, active: ActiveTools, pool: ToolPoolClient) -> None:
        self.tools: Sequence[ToolDefinition] = ()
        self.ids: dict[str, ToolId] = {}
        self.targets: dict[str, HostedTool] = {}
        self.needing_approval: set[str] = set()
        self.listings: list[tuple[str, ToolListResult]] = []
        """By the label of each MCP server."""
        self._active = active
        self._pool = pool
        self._names: dict[ToolId, str] = {}
        self._allowed: frozenset[str] | None = None
        """What a `tool_choice` of the type `allowed_tools` lists."""

    async def open(self, tenant: str, warnings: list[str]) -> None:
        """Lists the hosted tools and names all tools. Raises RequestError."""
        defined = self._active.definitions()
        tool_definitions.check_size(defined)
        offers, errors, hosted = [], [], []
        for tool in defined:
            if not isinstance(tool.fields, ClientTool):
                hosted.append((tool, self._server_of(tool)))
                continue
            try:
                offers.append(_OfferedTool(tool.id, tool.fields.tool(tool.param), tool.group_description))
            except RequestError as error:
                errors.append(error)
        listings = await asyncio.gather(*(self._pool.listing(server, tenant) for _, server in hosted))
        for (tool, server), listing in zip(hosted, listings, strict=True):
            if listing.full:
                raise RequestError(429, "tenant_limit", str(listing.error), tool.param)
            if isinstance(tool.fields, McpServerTool):
                offers += self._server_offers(tool, tool.fields, server, listing)
            else:
                offers.append(_python_offer(tool, listing))
        self.tools = rules.usable_tools(list(self._named(offers)), warnings, errors)

    def name_of(self, tool_id: ToolId) -> str:
        """Returns the name that the model knows, also for a tool that only an earlier request had."""
        return self._names.get(tool_id, tool_id.name)

    def why_not_runnable(self, tool_id: ToolId) -> str | None:
        """Checks an approved call. The model wrote it earlier, so of `tool_choice` only a list applies."""
        if tool_id not in self._names:
            errors = (listing.error for label, listing in self.listings if label == tool_id.group)
            return next(errors, None) or "its tool is not among those that the request allows"
        if self._allowed is not None and self._names[tool_id] not in self._allowed:
            return "its tool is not among those that tool_choice allows"
        return None

    def choice(self, given: object, *, parallel: bool) -> ToolChoice:
        mode, names = rules.openai_choice_mode(given), None
        if mode == "forced":
            names = frozenset(self._matching(parse(_ChosenTool, given, "tool_choice")))
        elif mode == "allowed_tools":
            allowed = parse(_ResponseAllowedTools, given, "tool_choice")
            named = (it for it in allowed.tools if not is_web_search(it.type))
            self._allowed = frozenset(name for it in named for name in self._matching(it))
            mode, names = allowed.mode, self._allowed
        return rules.make_tool_choice(self.tools, mode, names, parallel=parallel)

    def _server_of(self, tool: DefinedTool) -> str:
        if isinstance(tool.fields, McpServerTool):
            return _server_name(tool.fields, self._pool.servers, tool.param)
        if BUILT_IN not in self._pool.servers:
            message = "this pool cannot run code_interpreter: its manifest has no tools.builtin: [python]"
            raise unsupported(message, f"{tool.param}.type")
        return BUILT_IN

    def _server_offers(
        self, tool: DefinedTool, fields: McpServerTool, server: str, listing: ToolListResult
    ) -> Iterator[_OfferedTool]:
        if not listing.error:
            self._active.check_removals(tool.id, {info.name for info in listing.tools})
        allowed = filter(fields.allowed_tools.matches, listing.tools)
        infos = [info for info in allowed if self._active.has_server_tool(tool.id, info.name)]
        self.listings.append((fields.server_label, ToolListResult(infos, listing.error)))
        for info in infos:
            tool_id, target = tool.id._replace(name=info.name), HostedTool(server, info.name)
            needs_approval = fields.needs_approval(info)
            yield _OfferedTool(tool_id, _as_tool(info), tool.group_description, target, needs_approval)

    def _named(self, offers: Sequence[_OfferedTool]) -> Iterator[ToolDefinition]:
        """Gives each tool a unique name. Templates have no groups, so a group's first tool describes it."""
        uses, introduced = Counter(it.id.name for it in offers), set[tuple[str | None, str]]()
        for tool_id, tool, about, target, needs_approval in offers:
            prefix = tool_id.group or (tool_id.kind if target else None)
            name = f"{prefix}__{tool_id.name}" if prefix and uses[tool_id.name] > 1 else tool_id.name
            if prefix:
                name = _ODD_CHARACTERS.sub("_", name)[-128:]
            if target and (not name or name in self.ids or (name != tool_id.name and name in uses)):
                name = f"{name[-120:]}_{len(self.ids)}"  # The replacement can make names equal.
            self.ids[name], self._names[tool_id] = tool_id, name
            if target:
                self.targets[name] = target
            if needs_approval:
                self.needing_approval.add(name)
            if about and (tool_id.group, about) not in introduced:
                introduced.add((tool_id.group, about))
                tool = tool._replace(description=f"About {tool_id.group}: {about}\n\n{tool.description}")
            yield tool._replace(name=name)

    def _matching(self, named: ToolReference) -> list[str]:
        names = [name for name, tool_id in self.ids.items() if named.selects(tool_id)]
        if not names:
            message = f"tool_choice names {named}, which is not among the tools that can run"
            raise invalid(message, "tool_choice")
        return names


def _python_offer(tool: DefinedTool, listing: ToolListResult) -> _OfferedTool:
    """Fails if Python is unavailable, since the model would then make up what its code computes."""
    for info in listing.tools:
        if info.name == PYTHON:
            return _OfferedTool(tool.id, _as_tool(info), "", HostedTool(BUILT_IN, PYTHON))
    message = f"code_interpreter cannot run: {listing.error or 'python is off'}"
    raise RequestError(503, "no_worker", message, tool.param)


def _as_tool(info: ToolInfo) -> ToolDefinition:
    param = f"the schema of the tool {info.name}"
    schema = JsonSchema(info.input_schema or rules.NO_PARAMETERS, param, from_server=True)
    return ToolDefinition(info.name, info.description, schema)


def _server_name(server: McpServerTool, known: Mapping[str, str | None], param: str) -> str:
    names = [name for name in known if name != BUILT_IN]
    if server.server_url is not None:
        wanted = server.server_url.rstrip("/")
        listed = [it for it in names if (url := known[it]) and url.rstrip("/") == wanted]
        if not listed:
            message = "server_url is not in the manifest; leave it out, and name a server in server_label"
            raise invalid(message, f"{param}.server_url")
        return server.server_label if server.server_label in listed else listed[0]
    if server.server_label not in names:
        have = ", ".join(names) or "none"
        message = f"there is no MCP server {quoted(server.server_label)}; this pool has {have}"
        raise invalid(message, f"{param}.server_label")
    return server.server_label
