"""Clients' connections: accepting them, draining them, dropping stalled ones and logging malformed ones."""

import asyncio
import logging
import ssl
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tercet_core.errors import TercetError
from tercet_core.runtime.sockets import listening_socket, reason_of
from tercet_core.settings.process import LINGER_SECONDS
from tercet_proto.transport import join_address

TIMEOUT_SECONDS = 60.0
_SWEEPS = 30
"""In each timeout. Counting sweeps, not seconds, keeps a pause of this process from timing a client out."""
_DRAIN_POLL_SECONDS = 0.05
_BACKLOG = 4096


async def listen(
    runner: web.BaseRunner, host: str, port: int, tls: ssl.SSLContext | None = None, *, ipv6: bool = True
) -> None:
    """A wildcard address means both families, but without `ipv6` 0.0.0.0 means only its own."""
    try:
        if host == "::" or (host == "0.0.0.0" and ipv6):
            await web.SockSite(
                runner, listening_socket(host, port), ssl_context=tls, backlog=_BACKLOG
            ).start()
        else:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=_BACKLOG).start()
    except OSError as error:
        raise TercetError(f"cannot listen on {join_address(host, port)}: {reason_of(error)}") from None


class ConnectionDrainer:
    """Closes clients' connections at shutdown without failing a request.

    Taking a pod out of its Service stops new connections, but not requests on the open ones. So each open one
    may bring one more request, whose reply tells the client to reconnect. One that stays idle is closed.
    """

    def __init__(self) -> None:
        self._busy: set[object] = set()
        self._kept: set[object] | None = None

    @contextmanager
    def serving(self, request: web.Request) -> Iterator[None]:
        self._busy.add(connection := request.protocol)
        try:
            yield
        finally:
            self._busy.discard(connection)

    def admits(self, request: web.Request) -> bool:
        return self._kept is None or request.protocol in self._kept

    async def close_if_draining(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._kept is not None:
            response.force_close()
            response.headers["Connection"] = "close"

    async def drain(self, server: web.Server, seconds: float, tick: Callable[[float], None]) -> None:
        """Returns when the connections that are open now have closed. `tick` gets the seconds so far."""
        began = time.monotonic()
        last_busy = dict.fromkeys(server.connections, began)
        self._kept = set(last_busy)
        while (now := time.monotonic()) < began + seconds:
            remaining = last_busy.keys() & server.connections
            if not remaining:
                return
            for connection in remaining:
                if connection in self._busy:
                    last_busy[connection] = now
                elif now - last_busy[connection] > LINGER_SECONDS:
                    connection.force_close()
            tick(now - began)
            await asyncio.sleep(_DRAIN_POLL_SECONDS)


class ClientTimeouts:
    """Drops the connections of clients that stop reading their reply, or never send a request."""

    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._requested: set[object] = set()

    def on_request(self, request: web.Request) -> None:
        self._requested.add(request.protocol)

    async def watch(self, server: web.Server) -> None:
        """Runs until cancelled. A client is stalled while we hold bytes that the kernel has no room for."""
        stalled_sweeps: Counter[object] = Counter()
        while True:
            await asyncio.sleep(TIMEOUT_SECONDS / _SWEEPS)
            self._requested.intersection_update(server.connections)
            before, stalled_sweeps = stalled_sweeps, Counter()
            for connection in server.connections:
                transport, requested = connection.transport, connection in self._requested
                if transport and (transport.get_write_buffer_size() or not requested):
                    stalled_sweeps[connection, requested] = before[connection, requested] + 1
                    if stalled_sweeps[connection, requested] > _SWEEPS:
                        transport.abort()
                        if requested:
                            self._on_drop()


def redact_malformed_request(record: logging.LogRecord) -> bool:
    """A log filter. aiohttp quotes a request line that it cannot parse, which may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args = "a client sent malformed HTTP (%s)", (type(error).__name__,)
        record.exc_info = None
    return True
