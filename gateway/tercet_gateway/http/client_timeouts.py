"""Closing the connections of clients that do not read what they asked for, or never ask for anything."""

import asyncio
from collections import Counter
from collections.abc import Callable

from aiohttp import web

TIMEOUT_SECONDS = 60.0
_SWEEPS = 30
"""In that time. Counting sweeps keeps a pause of this process from being blamed on a client."""


class ClientTimeouts:
    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._requested: set[object] = set()

    def on_request(self, request: web.Request) -> None:
        self._requested.add(request.protocol)

    async def watch(self, server: web.Server) -> None:
        """Until cancelled. A client is behind while we hold bytes that the kernel has no room for."""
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
