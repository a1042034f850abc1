"""All of a worker's tools as one MCP server, to which gateways relay `/mcp`. It keeps no sessions."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

import anyio
import uvicorn
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet_core.membership import Membership
from tercet_core.tracing import Trace, current_trace
from tercet_proto.transport import MAX_ARGUMENT_BYTES, REQUEST_HEADER, SECRET_HEADER, TENANT_HEADER
from tercet_workers.ports import STRANGER
from tercet_workers.tools.desk import Desk
from tercet_workers.tools.results import failure
from tercet_workers.tools.source import BUILT_IN

SEPARATOR = "__"
_STARTING_SECONDS = 10.0
_CLOSING_SECONDS = 1


class _Handlers:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    async def list_tools(self, context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        """Many clients list only once, so this waits a while for servers that are starting."""
        sources = self._desk.sources
        with suppress(TimeoutError):
            async with asyncio.timeout(_STARTING_SECONDS):
                while any(source.offer.state == "starting" for source in sources.values()):
                    await self._desk.next_change.wait()
        # With an output schema, a client would refuse a result that had to be cut.
        tools = [
            tool.model_copy(update={"name": _prefix(name) + tool.name, "output_schema": None})
            for name, source in sources.items()
            for tool in source.offer.tools
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        fitting = (name for name in self._desk.sources if params.name.startswith(_prefix(name)))
        server = max(fitting, key=len, default=BUILT_IN)
        tool = params.name.removeprefix(_prefix(server))
        if server == BUILT_IN and tool != "python":
            return failure(f"there is no tool {params.name[:80]!r}")
        headers = context.request.headers if context.request else {}
        tenant = unquote(headers.get(TENANT_HEADER, ""))
        current_trace.set(Trace(headers.get(REQUEST_HEADER, ""), headers.get("traceparent", "")))
        call = asyncio.create_task(self._desk.call(server, tool, params.arguments or {}, tenant))
        try:
            return await asyncio.shield(call)
        finally:
            # Once. The SDK cancels at every await, which would cut short the sandbox's clearing up.
            if call.cancel():
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([call])


def _prefix(server: str) -> str:
    return server and server + SEPARATOR


class _Requests:
    """Ends each when its client leaves, which the SDK does not do for clients of the handshake protocol."""

    def __init__(self, app: ASGIApp, membership: Membership) -> None:
        self._membership = membership
        self._app = app
        self._unanswered: set[anyio.CancelScope] = set()

    def end(self) -> None:
        for scope in self._unanswered:
            scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if not self._membership.admits(Headers(scope=scope).getlist(SECRET_HEADER)):
            await Response(STRANGER, status_code=401)(scope, receive, send)
            return
        messages: asyncio.Queue[Message] = asyncio.Queue(1)
        group = anyio.create_task_group()

        async def watch() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await messages.put(message)
            if group.cancel_scope in self._unanswered:
                group.cancel_scope.cancel()

        async def answer(message: Message) -> None:
            self._unanswered.discard(group.cancel_scope)
            await send(message)

        self._unanswered.add(group.cancel_scope)
        try:
            async with group:
                group.start_soon(watch)
                await self._app(scope, messages.get, answer)
                group.cancel_scope.cancel()
            if group.cancel_scope in self._unanswered:
                await Response(status_code=503)(scope, receive, send)
        finally:
            self._unanswered.discard(group.cancel_scope)


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the worker's."""
        yield


def _renewing(membership: Membership) -> ssl.SSLContext | None:
    """Each connection gets the certificate of its moment."""

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if membership.tls:
            connection.context = membership.tls.server

    if membership.tls is None:
        return None
    membership.tls.server.sni_callback = choose
    return membership.tls.server


@asynccontextmanager
async def serving_mcp(desk: Desk, listener: socket.socket, membership: Membership) -> AsyncIterator[None]:
    handlers = _Handlers(desk)
    app = Server(
        "tercet",
        version=version("tercet"),
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        # Checking a call's headers against its schema is left to the server that has the tool.
        get_tool_input_schema=lambda _: None,
    ).streamable_http_app(
        stateless_http=True,
        # Not events, of which the official client refuses any over 1 MiB.
        json_response=True,
        max_request_body_size=MAX_ARGUMENT_BYTES,
        # A browser sends an origin and a gateway does not, so no web page gets in.
        transport_security=TransportSecuritySettings(validate_host=False),
    )
    requests = _Requests(app, membership)
    config = uvicorn.Config(
        requests,
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    config.load()
    config.ssl = _renewing(membership)
    server = _Uvicorn(config)
    async with asyncio.TaskGroup() as group:
        group.create_task(server.serve([listener]))
        try:
            yield
        finally:
            requests.end()
            server.should_exit = True
