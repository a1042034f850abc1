"""Replies of server-sent events.

The status line waits for the first flush, so that a bad request still gets an HTTP error. After a long
silence a filler goes out, which keeps proxies and clients from timing out while a tool runs.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

from aiohttp import HttpVersion11, web

from tercet_gateway.http.common.body import dumps

KEEPALIVE_SECONDS = 5.0

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event_response(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers=_HEADERS)
    if request.version < HttpVersion11:
        response.force_close()  # Nothing else marks the end there, and aiohttp would grant a keep-alive.
    return response


class SseWriter:
    """Named events, which a writer queues and this sends."""

    def __init__(
        self, request: web.Request, headers: Callable[[], Mapping[str, str]], filler: str = ": waiting\n\n"
    ) -> None:
        self._request = request
        self._headers = headers
        self._filler = filler
        self._response = event_response(request)
        self._events: list[str] = []
        self._woken = asyncio.Event()
        self._writing = asyncio.Lock()
        self._active = False

    async def __aenter__(self) -> Self:
        self._background = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._background.cancel()

    @property
    def begun(self) -> bool:
        return self._response.prepared or self._writing.locked()

    def add(self, event: Mapping[str, object]) -> None:
        self._events.append(f"event: {event['type']}\ndata: {dumps(event)}\n\n")

    def wake(self) -> None:
        """Have the events sent without waiting for that."""
        self._woken.set()

    async def flush(self) -> None:
        async with self._writing:
            if not self._response.prepared:
                self._response.headers.update(self._headers())
                await self._response.prepare(self._request)
            if events := "".join(self._events):
                self._events, self._active = [], True
                await self._response.write(events.encode())

    async def finish(self) -> web.StreamResponse:
        await self.flush()
        await self._response.write_eof()
        return self._response

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):  # The handler is cancelled for that.
            while True:
                self._active = False
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEPALIVE_SECONDS):
                        await self._woken.wait()
                if not (self._woken.is_set() or self._active):
                    self._events.append(self._filler)
                self._woken.clear()
                await self.flush()
