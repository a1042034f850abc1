"""`/mcp`: each request is passed to a tool worker's MCP server. That has no sessions, so any will do."""

from collections.abc import AsyncIterator
from urllib.parse import quote

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from tercet_gateway.errors import RequestError
from tercet_gateway.gateway import Gateway
from tercet_gateway.http.auth import authenticate
from tercet_gateway.http.origin import refuse_web_pages
from tercet_gateway.tools.client import ATTEMPTS, Unavailable
from tercet_gateway.tools.link import ToolLink
from tercet_proto.transport import MAX_ARGUMENT_BYTES, SILENCE_SECONDS, TENANT_HEADER

_PASSED = ("accept", "content-type", "mcp-protocol-version", "mcp-method", "mcp-name")
"""No other header reaches a worker, and so no key does."""


class McpRelay:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def add_to(self, app: web.Application) -> None:
        app.router.add_post("/mcp", self._relay)
        app.cleanup_ctx.append(self._connecting)

    async def _connecting(self, _: web.Application) -> AsyncIterator[None]:
        """A connection for each request: if a reused one broke, nobody could say whether the call had run."""
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(connect=SILENCE_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            yield

    async def _relay(self, request: web.Request) -> web.StreamResponse:
        gateway = self._gateway
        tenant = authenticate(request, gateway.keys, gateway.settings.tenant_header)
        if gateway.keys is None:
            refuse_web_pages(request, gateway.settings.host)
        if not gateway.tools.servers:
            raise RequestError(404, "unknown_url", "this pool has no tools; add spec.tools to its manifest")
        body = await _read(request)
        headers = [(name, it) for name in _PASSED for it in request.headers.getall(name, ()) if it.isascii()]
        headers.append((TENANT_HEADER, quote(tenant, errors="replace")))
        reason = f"{ATTEMPTS} tool workers could not be reached"
        for _ in range(ATTEMPTS):
            try:
                link = await gateway.tools.choose(None)
            except Unavailable as error:
                reason = str(error)
                break
            try:
                return await self._pass(link, headers, body)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                link.suspect = True
            except (aiohttp.ClientError, TimeoutError):
                gateway.metrics.tool_failures.labels("lost").inc()
                message = "the tool worker was lost during the request, and a call may have run"
                raise RequestError(502, "worker_failed", message) from None
        gateway.metrics.tool_failures.labels("unavailable").inc()
        raise RequestError(503, "no_worker", reason)

    async def _pass(self, link: ToolLink, headers: list[tuple[str, str]], body: bytes) -> web.Response:
        """If the client leaves, the connection to the worker closes, which stops the tool."""
        assert link.last is not None
        url = f"http://{link.address.rpartition(':')[0]}:{link.last.mcp_port}/mcp"
        async with (
            link.using(None),
            self._session.post(url, data=body, headers=headers, allow_redirects=False) as reply,
        ):
            if reply.status >= 500 and reply.content_type != "application/json":  # The worker is stopping.
                reply.raise_for_status()
            # Whole, so that a worker that is lost halfway still gives the client an error.
            returned = {name: reply.headers[name] for name in ["content-type"] if name in reply.headers}
            return web.Response(status=reply.status, headers=returned, body=await reply.read())


async def _read(request: web.Request) -> bytes:
    too_large = RequestError(413, "request_too_large", f"the body is over {MAX_ARGUMENT_BYTES >> 20} MiB")
    if (request.content_length or 0) > MAX_ARGUMENT_BYTES:
        raise too_large
    try:
        return await request.clone(client_max_size=MAX_ARGUMENT_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError(
            400, "invalid_json", "the body is not in the encoding that its headers name"
        ) from None
