"""The HTTP and stdio transports to an MCP server. Both record diagnostics as they go."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from tercet_core.errors import TercetError
from tercet_tools.providers.mcp.diagnostics import ConnectionDiagnostics, http_errors

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 16 << 20
_MAX_LINE_BYTES = 64 << 10
_HEADER_VALUE = re.compile(r"[\t -~]*")
_FINAL_STDERR_SECONDS = 0.5


@asynccontextmanager
async def http_transport(
    url: str, headers: Mapping[str, str], diagnostics: ConnectionDiagnostics
) -> AsyncIterator[Any]:
    """The SDK follows no redirect to another origin, so the headers go nowhere else."""
    stripped = {name: value.strip() for name, value in headers.items()}
    for name, value in stripped.items():
        if not _HEADER_VALUE.fullmatch(value):
            raise TercetError(f"the header {name} must be one line of ASCII")

    async def observe(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            diagnostics.last_output = f"HTTP {response.status_code}" if response.is_error else ""
            diagnostics.has_session |= "mcp-session-id" in response.headers
            # The protocol sends its own errors with these two statuses.
            is_json = response.headers.get("content-type", "").lower().startswith("application/json")
            if response.is_error and not (is_json and response.status_code in (400, 404)):
                http_errors.get([]).append(response.status_code)
            # Many servers refuse a session that they have lost with 400, and the SDK knows only 404.
            if response.status_code == 400 and "mcp-session-id" in response.request.headers:
                response.status_code = 404
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _SizeLimitedStream(response.stream)

    async with (
        httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **stripped},
            timeout=None,
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
            event_hooks={"response": [observe]},
            # A proxy that the pool names for its downloads could not reach a Service.
            mounts={"http://": httpx2.AsyncHTTPTransport()} if url.startswith("http://") else None,
        ) as client,
        streamable_http_client(
            url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


class _SizeLimitedStream(httpx2.AsyncByteStream):
    """A response body that fails once it is over `MAX_MESSAGE_BYTES`."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self._stream:
            if (size := size + len(piece)) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(f"its answer is over {MAX_MESSAGE_BYTES >> 20} MiB")
            yield piece

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def stdio_transport(
    name: str, parameters: StdioServerParameters, diagnostics: ConnectionDiagnostics
) -> AsyncIterator[Any]:
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb", 0) as reader, os.fdopen(write_end, "w") as writer:
        loop = asyncio.get_running_loop()
        pipe, stderr = await loop.connect_read_pipe(lambda: _StderrLogger(name, diagnostics), reader)
        try:
            async with stdio_client(parameters, writer) as streams:
                writer.close()
                yield streams
        except Exception:
            with suppress(TimeoutError):
                await asyncio.wait_for(stderr.ended.wait(), _FINAL_STDERR_SECONDS)
            raise
        finally:
            pipe.close()


class _StderrLogger(asyncio.Protocol):
    """Copies a command's standard error to the worker's log, which hides secrets.

    Many servers print each call's arguments, so after the first call it is logged at debug level only.
    """

    def __init__(self, name: str, diagnostics: ConnectionDiagnostics) -> None:
        self.ended = asyncio.Event()
        self._name = name
        self._diagnostics = diagnostics
        self._rest = b""

    def data_received(self, data: bytes) -> None:
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[: _MAX_LINE_BYTES + 1]
        for line in lines:
            # A line is never cut, since half of a secret would not be recognised.
            too_long = len(line) > _MAX_LINE_BYTES
            if text := "[a long line is left out]" if too_long else line.decode(errors="replace").strip():
                level = logging.DEBUG if self._diagnostics.called else logging.INFO
                log.log(level, "%s: %s", self._name, text)
                self._diagnostics.record_stderr(text)

    def eof_received(self) -> None:
        self.data_received(b"\n")
        self.ended.set()
        self._diagnostics.on_exit()
