"""Writes server-sent events, for all the APIs.

The status line waits for the first flush, so that most failures can still be HTTP errors. A silent stream
gets keep-alive events, which stop proxies and clients from timing out while a request queues or a tool runs.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

from aiohttp import HttpVersion11, hdrs, web

from tercet_gateway.http.common.body import dumps, warning_headers

KEEPALIVE_SECONDS = 5.0

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class WriteBatch:
    """Direct writes to clients' sockets, held until the event loop's next iteration.

    All tokens of a worker's step thus become events before the first is sent. A system call after each token
    would leave the CPU's caches cold for the next.
    """

    def __init__(self) -> None:
        self.writes: list[tuple[asyncio.WriteTransport, bytes]] = []
        """Whoever adds the first one schedules `flush`."""

    def flush(self) -> None:
        """Call it before writing to one of the connections in any other way."""
        writes, self.writes = self.writes, []
        for transport, data in writes:
            if not transport.is_closing():
                transport.write(data)


WRITE_BATCH = web.AppKey("write_batch", WriteBatch)


class SseWriter:
    """One reply's event stream. `send` queues events, and `flush` writes them. Use it in a `with` block."""

    def __init__(
        self, request: web.Request, warnings: Sequence[str], keepalive: str = ": waiting\n\n"
    ) -> None:
        """`warnings` may grow until the first flush, which puts them in a header."""
        self._request = request
        self._warnings = warnings
        self._keepalive = keepalive
        self._batch = request.app[WRITE_BATCH]
        self._response = web.StreamResponse(headers=_HEADERS)
        if request.version < HttpVersion11:
            self._response.force_close()  # Only that marks the end there, and aiohttp would keep it open.
        self._transport: asyncio.Transport | None = None
        """Set once the headers of a chunked reply are out, which allows direct writes."""
        self._events: list[str] = []
        self._writing = asyncio.Lock()
        self._flusher: asyncio.Task[None] | None = None
        self._active = False

    def __enter__(self) -> Self:
        self._start_timer()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._flusher:
            self._flusher.cancel()

    @property
    def started(self) -> bool:
        """True once the status line is out, so that a failure can no longer be an HTTP error."""
        return self._response.prepared or self._writing.locked()

    def send(self, events: str) -> None:
        self._events.append(events)

    def send_named(self, event: Mapping[str, object]) -> None:
        """Queues an event whose name is its `type`."""
        self._events.append(f"event: {event['type']}\ndata: {dumps(event)}\n\n")

    def try_send_now(self, event: str) -> bool:
        """Writes to the socket directly, since waking the handler costs more than a token's own work.

        Returns False if the client is behind or other events wait. The caller then uses `send` and `flush`.
        """
        transport = self._transport
        if transport is None or self._events or transport.get_write_buffer_size():
            return False
        data, writes = event.encode(), self._batch.writes
        if not writes:
            asyncio.get_running_loop().call_soon(self._batch.flush)
        writes.append((transport, b"%x\r\n%b\r\n" % (len(data), data)))
        self._active = True
        return True

    async def flush(self) -> None:
        """Waits while the client is behind."""
        self._active |= any(self._events)
        await self._write()

    def flush_soon(self) -> None:
        """Flushes in the background, for a caller that must not wait for the client."""
        if not self._flusher or self._flusher.done():
            self._flusher = asyncio.create_task(self._write_in_background())

    async def close(self) -> web.StreamResponse:
        await self._write(last=True)
        return self._response

    async def _write(self, *, last: bool = False) -> None:
        response = self._response
        async with self._writing:
            if not response.prepared:
                response.headers.update(warning_headers(self._warnings))
                await response.prepare(self._request)
                if response.headers.get(hdrs.TRANSFER_ENCODING) == "chunked":
                    self._transport = self._request.transport
            self._batch.flush()
            data, self._events = "".join(self._events).encode(), []
            if last:
                await response.write_eof(data)
            elif data:
                await response.write(data)

    async def _write_in_background(self) -> None:
        with suppress(ConnectionError):  # aiohttp cancels the handler when its client leaves.
            while self._events:
                await self._write()

    def _start_timer(self) -> None:
        """One timer for the whole stream costs less than a timeout around each event."""
        self._active = False
        self._timer = asyncio.get_running_loop().call_later(KEEPALIVE_SECONDS, self._keep_alive)

    def _keep_alive(self) -> None:
        if not (self._active or self._writing.locked()):
            self.send(self._keepalive)
            self.flush_soon()
        self._start_timer()
