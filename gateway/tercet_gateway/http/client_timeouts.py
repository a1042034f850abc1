"""Closing the connections of clients that do not read what they asked for, or never ask for anything."""

import asyncio
from collections import Counter
from collections.abc import Callable

from aiohttp import web

TIMEOUT_SECONDS = 60.0
_SWEEPS = 30
"""In that time. Counting sweeps keeps a pause of this process from being blamed on a client."""


class ClientTimeouts:
    def __init__(self, dropped: Callable[[], None]) -> None:
        self._dropped = dropped
        self._spoken: set[object] = set()

    def heard(self, request: web.Request) -> None:
        self._spoken.add(request.protocol)

    async def watch(self, server: web.Server) -> None:
        """Until cancelled. A client is behind while we hold bytes that the kernel has no room for."""
        strikes: Counter[object] = Counter()
        while True:
            await asyncio.sleep(TIMEOUT_SECONDS / _SWEEPS)
            self._spoken.intersection_update(server.connections)
            before, strikes = strikes, Counter()
            for connection in server.connections:
                transport, spoken = connection.transport, connection in self._spoken
                if transport and (transport.get_write_buffer_size() or not spoken):
                    strikes[connection, spoken] = before[connection, spoken] + 1
                    if strikes[connection, spoken] > _SWEEPS:
                        transport.abort()
                        if spoken:
                            self._dropped()
