"""Serves all of a worker's tools as one stateless MCP server. Gateways relay `/mcp` to it."""

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.inbound import X_MCP_HEADER_KEY
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.grpc_server import NOT_A_MEMBER
from tercet_core.runtime.tracing import RequestTrace, current_trace
from tercet_proto import transport
from tercet_tools.dispatcher import ToolDispatcher
from tercet_tools.providers.base import BUILT_IN, ToolProvider
from tercet_tools.providers.results import for_handshake_revisions

SEPARATOR = "__"
_CLOSING_SECONDS = 1
_REMEMBERED_CANCELS = 1024
_Context = ServerRequestContext[Any]


async def _list_tools(dispatcher: ToolDispatcher, context: _Context, _: object) -> types.ListToolsResult:
    listings = await dispatcher.listings(_tenant(context))
    tools = [_as_listed(name, tool) for name, listing in listings.items() for tool in listing.tools]
    return types.ListToolsResult(tools=tools)


async def _call_tool(
    dispatcher: ToolDispatcher, context: _Context, params: types.CallToolRequestParams
) -> types.CallToolResult:
    matching = (name for name in dispatcher.providers if params.name.startswith(_prefix(name)))
    server = max(matching, key=len, default=BUILT_IN)
    tool, tenant = params.name.removeprefix(_prefix(server)), _tenant(context)
    if not await _may_have_tool(dispatcher.providers.get(server), tool, tenant):
        raise MCPError(types.INVALID_PARAMS, f"there is no tool {params.name[:80]!r}")
    headers = context.request.headers if context.request else {}
    current_trace.set(RequestTrace(headers.get(transport.REQUEST_HEADER, ""), headers.get("traceparent", "")))
    call = asyncio.create_task(dispatcher.call(server, tool, params.arguments or {}, tenant))
    try:
        result = await asyncio.shield(call)
    finally:
        # Cancel only once. The SDK cancels at every await, which would interrupt the sandbox's cleanup.
        if call.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([call])
    legacy = context.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS
    return for_handshake_revisions(result) if legacy else result


async def _may_have_tool(provider: ToolProvider | None, tool: str, tenant: str) -> bool:
    """True for any tool of a server that is not up. The call then waits, or says why it is down."""
    if provider is None or (provider.name == BUILT_IN and tool != "python"):
        return False
    listing = await provider.listing_for(tenant)
    return listing.state != "up" or any(it.name == tool for it in listing.tools)


def _as_listed(server: str, tool: types.Tool) -> types.Tool:
    """Prefixes the name, and drops the output schema, with which clients would refuse a truncated result."""
    name, schema = _prefix(server) + tool.name, _without_header_annotations(tool.input_schema)
    return tool.model_copy(update={"name": name, "input_schema": schema, "output_schema": None})


def _without_header_annotations(schema: Any) -> Any:
    """Removes the requests to repeat an argument in a header. The worker sends those headers itself."""
    if not isinstance(schema, dict):
        return schema
    result = {keyword: value for keyword, value in schema.items() if keyword != X_MCP_HEADER_KEY}
    if isinstance(properties := result.get("properties"), dict):  # MCP allows them nowhere else.
        result["properties"] = {name: _without_header_annotations(it) for name, it in properties.items()}
    return result


def _tenant(context: _Context) -> str:
    return unquote(context.request.headers.get(transport.TENANT_HEADER, "")) if context.request else ""


def _prefix(server: str) -> str:
    return server and server + SEPARATOR


class _McpRequestMiddleware:
    """ASGI middleware that checks the pool's secret and cancels requests.

    A request with a call id stops when a cancellation names that id. Any other stops when its client
    disconnects. The SDK's stateless server does neither for the protocol revisions with a handshake.
    """

    def __init__(self, app: ASGIApp, credentials: PoolCredentials) -> None:
        self._credentials = credentials
        self._app = app
        self._unanswered: dict[anyio.CancelScope, str | None] = {}
        self._cancelled = deque[str](maxlen=_REMEMBERED_CANCELS)
        """A cancellation can overtake its call, since it may come through another gateway."""

    def end(self) -> None:
        for scope in self._unanswered:
            scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        call_id = headers.get(transport.CALL_HEADER)
        if not self._credentials.admits(headers.getlist(transport.SECRET_HEADER)):
            await Response(NOT_A_MEMBER, status_code=401)(scope, receive, send)
        elif prefix := headers.get(transport.CANCEL_HEADER):
            self._cancel(prefix)
            await Response(status_code=202)(scope, receive, send)
        elif call_id in self._cancelled or not await self._serve(call_id, scope, receive, send):
            # A cancelled request gets no JSON-RPC response. Any other was ended by the worker's drain.
            await Response(status_code=202 if call_id in self._cancelled else 503)(scope, receive, send)

    def _cancel(self, prefix: str) -> None:
        self._cancelled.append(prefix)
        for scope, running in self._unanswered.items():
            if running and running.startswith(prefix):
                self._cancelled.append(running)
                scope.cancel()

    async def _serve(self, call_id: str | None, scope: Scope, receive: Receive, send: Send) -> bool:
        """Returns whether a response was sent."""
        messages: asyncio.Queue[Message] = asyncio.Queue(1)
        group = anyio.create_task_group()

        async def watch_disconnect() -> None:
            body_complete = False
            while (message := await receive())["type"] != "http.disconnect":
                body_complete = not message.get("more_body")
                await messages.put(message)
            if group.cancel_scope in self._unanswered and not (call_id and body_complete):
                group.cancel_scope.cancel()

        async def respond(message: Message) -> None:
            self._unanswered.pop(group.cancel_scope, None)
            await send(message)

        self._unanswered[group.cancel_scope] = call_id
        try:
            async with group:
                group.start_soon(watch_disconnect)
                await self._app(scope, messages.get, respond)
                group.cancel_scope.cancel()
            return group.cancel_scope not in self._unanswered
        finally:
            self._unanswered.pop(group.cancel_scope, None)


class _EmbeddedUvicorn(uvicorn.Server):
    """A uvicorn server that leaves signal handling to the worker."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serving_mcp(
    dispatcher: ToolDispatcher, listener: socket.socket, credentials: PoolCredentials
) -> AsyncIterator[None]:
    app = Server(
        "tercet",
        version=version("tercet"),
        on_list_tools=partial(_list_tools, dispatcher),
        on_call_tool=partial(_call_tool, dispatcher),
        # No listed tool asks for headers, so there are none to check.
        get_tool_input_schema=lambda _: None,
    ).streamable_http_app(
        stateless_http=True,
        # The official client refuses server-sent events over 1 MiB.
        json_response=True,
        max_request_body_size=transport.MAX_ARGUMENT_BYTES,
        # A browser sends an origin and a gateway does not, so no web page gets in.
        transport_security=TransportSecuritySettings(validate_host=False),
    )
    requests = _McpRequestMiddleware(app, credentials)
    config = uvicorn.Config(
        requests, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_CLOSING_SECONDS
    )
    config.load()
    config.ssl = credentials.server_context()
    server = _EmbeddedUvicorn(config)
    async with asyncio.TaskGroup() as group:
        group.create_task(server.serve([listener]))
        try:
            yield
        finally:
            requests.end()
            server.should_exit = True
