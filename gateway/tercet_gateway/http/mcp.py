"""The handlers of `/mcp`, which forward each request to a tool worker's MCP server.

No session is stored, so any gateway can serve any request. A client that sends `initialize` still gets a
random session id. It cancels calls by request id, and the session id keeps those apart from other clients'.
"""

import asyncio
import hashlib
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import quote

import aiohttp
import pydantic_core
from aiohttp import web

from tercet_gateway.clients.tools.client import ToolWorkerClient
from tercet_gateway.clients.tools.pool import ATTEMPTS, ToolUnavailableError
from tercet_gateway.http.common.auth import refuse_other_origins
from tercet_gateway.http.common.body import read_body
from tercet_gateway.http.common.state import CONTEXT, GATEWAY, TENANT
from tercet_gateway.types.errors import RequestError, invalid
from tercet_proto import transport

_SESSION_HEADER = "Mcp-Session-Id"
_FORWARDED = ("accept", "content-type", "mcp-protocol-version", "mcp-method", "mcp-name")
"""No other header of the client's reaches a worker, so its API key does not."""
_WORKER_SESSION = web.AppKey("mcp_worker_session", aiohttp.ClientSession)


async def worker_session(app: web.Application) -> AsyncIterator[None]:
    """Opens one connection for each request. If a reused one broke, the call might or might not have run."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(connect=transport.SILENCE_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        app[_WORKER_SESSION] = session
        yield


async def relay(request: web.Request) -> web.StreamResponse:
    gateway, context = request.app[GATEWAY], request[CONTEXT]
    refuse_other_origins(request)
    if not gateway.tools.servers:
        raise RequestError(404, "unknown_url", "this pool has no tools; add spec.tools to its manifest")
    body = bytes(await read_body(request, transport.MAX_ARGUMENT_BYTES))
    session = request.headers.get(_SESSION_HEADER)
    prefix = session and _digest([context.tenant, session])  # It keeps other tenants from naming these calls.
    headers = [(name, it) for name in _FORWARDED for it in request.headers.getall(name, ()) if it.isascii()]
    headers.append((transport.TENANT_HEADER, quote(context.tenant, errors="replace")))
    headers += [(transport.REQUEST_HEADER, context.trace.request_id), ("traceparent", context.trace.parent)]
    message, tool, initializes = None, None, False
    with suppress(ValueError):  # The worker checks the message. Only what routing needs is read here.
        message = pydantic_core.from_json(body)
    match message:
        case {"method": "initialize"}:
            initializes = True
        case {"method": "tools/call", "id": str() | int() as call, "params": {"name": str(name)}}:
            tool = name
            if prefix:
                headers.append((transport.CALL_HEADER, prefix + _digest(call)))
        case {"method": "notifications/cancelled", "params": {"requestId": str() | int() as call}} if prefix:
            await _cancel(request.app, prefix + _digest(call))
            return web.Response(status=202)
    response = await _forward_with_retry(request.app, tool, context.tenant, headers, body)
    if initializes and response.status == 200:
        response.headers[_SESSION_HEADER] = secrets.token_hex(16)
    return response


async def end_session(request: web.Request) -> web.Response:
    """Cancels the calls that the session still has running."""
    refuse_other_origins(request)
    if not (session := request.headers.get(_SESSION_HEADER)):
        raise invalid(f"DELETE ends a session, and needs the header {_SESSION_HEADER}")
    await _cancel(request.app, _digest([request[TENANT], session]))
    return web.Response(status=204)


async def _cancel(app: web.Application, name: str) -> None:
    """Tells every tool worker, since the call may have gone through another gateway."""

    async def notify(worker: ToolWorkerClient) -> None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(transport.SILENCE_SECONDS):
                await _forward(app, worker, [(transport.CANCEL_HEADER, name)], b"")

    await asyncio.gather(*map(notify, app[GATEWAY].tools.connected()))


async def _forward_with_retry(
    app: web.Application, tool: str | None, tenant: str, headers: list[tuple[str, str]], body: bytes
) -> web.Response:
    gateway = app[GATEWAY]
    server = None if tool is None else gateway.tools.server_of(tool)
    reason = f"{ATTEMPTS} tool workers could not be reached"
    for _ in range(ATTEMPTS):
        try:
            worker = await gateway.tools.choose_for_mcp(server, tenant)
        except ToolUnavailableError as error:
            reason = str(error)
            break
        try:
            response = await _forward(app, worker, headers, body)
            if not (server and gateway.tools.should_retry(worker, server, tenant)):
                return response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            worker.failed_call = True
        except (aiohttp.ClientError, TimeoutError):
            gateway.metrics.tool_failures.labels("lost").inc()
            message = "the tool worker was lost during the request, and a call may have run"
            raise RequestError(502, "worker_failed", message) from None
    gateway.metrics.tool_failures.labels("unavailable").inc()
    raise RequestError(503, "no_worker", reason)


async def _forward(
    app: web.Application, worker: ToolWorkerClient, headers: list[tuple[str, str]], body: bytes
) -> web.Response:
    """If the client leaves, the connection to the worker closes, which stops a call without a session."""
    if worker.last_update is None:
        raise aiohttp.ConnectionTimeoutError
    wire, host = worker.dialer.transport, worker.address.rpartition(":")[0]
    url, secure = f"{wire.scheme}://{host}:{worker.last_update.mcp_port}/mcp", wire.http_options()
    headers = [*headers, *((transport.SECRET_HEADER, secret) for secret in wire.secrets)]
    async with (
        worker.track_call(None),
        app[_WORKER_SESSION].post(url, data=body, headers=headers, allow_redirects=False, **secure) as reply,
    ):
        # The worker is stopping, or has other secrets. Its 401 is not about the client's key.
        if reply.status == 401 or (reply.status >= 500 and reply.content_type != "application/json"):
            reply.raise_for_status()
        # The body is read in full, so that the client gets an error if the worker is lost halfway.
        returned = {name: reply.headers[name] for name in ["content-type"] if name in reply.headers}
        return web.Response(status=reply.status, headers=returned, body=await reply.read())


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
