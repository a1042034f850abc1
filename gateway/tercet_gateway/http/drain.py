"""Letting go of clients' connections without failing a request.

Taking a pod out of its Service stops new connections, but not requests on the open ones. So each of those
may bring one more, whose reply tells the client to connect again. One that stays idle is closed.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import web

from tercet_core.settings.process import LINGER_SECONDS

_POLL_SECONDS = 0.05


class ConnectionDrainer:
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
        """Until the connections that are open now have closed. `tick` is told the seconds since now."""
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
            await asyncio.sleep(_POLL_SECONDS)
