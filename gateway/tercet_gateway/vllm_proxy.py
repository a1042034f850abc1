"""`tercet run vllm-proxy`: the only way into a vLLM server of a pool that has mutual TLS.

It runs beside the server, which listens on loopback. Its main port demands the pool's certificate and secret
for every route. Its metrics port gives anyone `/health` and `/metrics` in plaintext. vLLM's own TLS would
not do: it has one port, so a demand for certificates would shut out the kubelet and Prometheus too.
"""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
import uvloop
from aiohttp import web

from tercet_core.errors import ManifestError
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.open_files import raise_open_file_limit
from tercet_core.settings.proxy import ALIVE_PATH, KEY_VARIABLE, UPSTREAM_HOST, ProxySettings
from tercet_gateway.http.connections import listen, redact_malformed_request
from tercet_proto.transport import REQUEST_HEADER, SECRET_HEADER

log = logging.getLogger(__name__)

_PUBLIC_PATHS = ("/health", "/metrics")
_FORWARDED_HEADERS = ("content-type", "content-length", "accept", "x-data-parallel-rank", REQUEST_HEADER)
_KEEPALIVE_SECONDS = 2.0
"""Less than vLLM's 5 s, so that no request is sent on a connection that it is closing."""


@dataclass
class VllmProxy:
    """Decides which requests may reach the vLLM server, and passes them on."""

    vllm: aiohttp.ClientSession
    credentials: PoolCredentials

    async def serve_authenticated(self, request: web.BaseRequest) -> web.StreamResponse:
        if not self.credentials.admits(request.headers.getall(SECRET_HEADER, ())):
            return web.Response(status=401, text="the call has none of this pool's secrets")
        return await self._forward(request, request.raw_path)

    async def serve_public(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == ALIVE_PATH:
            return web.Response()
        if request.method != "GET" or request.path not in _PUBLIC_PATHS or request.body_exists:
            return web.Response(status=404)
        return await self._forward(request, request.path)

    async def _forward(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """If the caller leaves, the connection to vLLM closes, which aborts the request there."""
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        body = request.content if request.body_exists else None
        response = web.StreamResponse()
        try:
            async with self.vllm.request(
                request.method, path, data=body, headers=headers, allow_redirects=False
            ) as reply:
                response.set_status(reply.status)
                response.headers["content-type"] = reply.headers.get("content-type", "text/plain")
                await response.prepare(request)
                async for data in reply.content.iter_any():
                    await response.write(data)
        except (aiohttp.ClientError, OSError):
            if not response.prepared:
                return web.json_response({"error": {"message": "vLLM does not answer"}}, status=503)
            if request.transport:  # A stream that broke must not look as if it had ended.
                request.transport.abort()
        return response


def run(settings: ProxySettings) -> None:
    raise_open_file_limit()
    logging.getLogger("aiohttp.server").addFilter(redact_malformed_request)
    uvloop.run(_serve_until_signalled(settings))


async def _serve_until_signalled(settings: ProxySettings) -> None:
    """The proxy need not drain, since Kubernetes stops a sidecar only after the main container has ended."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving_proxy(settings, os.environ.get(KEY_VARIABLE, "")):
        await stop.wait()


@asynccontextmanager
async def serving_proxy(settings: ProxySettings, vllm_key: str) -> AsyncIterator[None]:
    credentials = PoolCredentials.for_server(settings.trust, settings.host)
    if (context := credentials.server_context()) is None:
        raise ManifestError("the proxy is for mutual TLS; set trust.tls_dir")
    vllm = aiohttp.ClientSession(
        f"http://{UPSTREAM_HOST}:{settings.vllm_port}",
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {vllm_key}"} if vllm_key else {},
        skip_auto_headers=["Accept-Encoding"],
    )
    proxy = VllmProxy(vllm, credentials)
    async with vllm, AsyncExitStack() as stack:
        for handler, port, tls in (
            (proxy.serve_authenticated, settings.port, context),
            (proxy.serve_public, settings.metrics_port, None),
        ):
            server = web.Server(handler, handler_cancellation=True, access_log=None, auto_decompress=False)
            runner = web.ServerRunner(server, shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await listen(runner, settings.host, port, tls)
        log.info("serving on port %d", settings.port)
        stack.callback(asyncio.create_task(credentials.watch()).cancel)
        yield
