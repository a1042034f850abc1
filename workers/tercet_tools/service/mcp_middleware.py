"""Authenticates the HTTP requests to a worker's MCP server, and stops those that are cancelled."""

import asyncio
from collections import deque

import anyio
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.grpc_server import NOT_A_MEMBER
from tercet_proto.transport import CALL_HEADER, CANCEL_HEADER, SECRET_HEADER

_REMEMBERED_CANCELS = 1024


class McpRequestMiddleware:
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
        call_id = headers.get(CALL_HEADER)
        if not self._credentials.admits(headers.getlist(SECRET_HEADER)):
            await Response(NOT_A_MEMBER, status_code=401)(scope, receive, send)
        elif prefix := headers.get(CANCEL_HEADER):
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
