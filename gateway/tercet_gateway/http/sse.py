"""Sending an answer as server-sent events.

The status line waits for the first token, so that nearly every failure can still be an HTTP error. After a
long silence a comment goes out instead, which keeps proxies and clients from timing out.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from aiohttp import HttpVersion11, hdrs, web

from tercet_gateway.answer import Answer, Delta
from tercet_gateway.errors import RequestError
from tercet_gateway.http.outbox import Outbox

KEEPALIVE_SECONDS = 5.0

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventFormat(Protocol):
    def events(self, deltas: Sequence[Delta], answer: Answer) -> str: ...

    def text_event(self, choice: int, text: str) -> str:
        """For more text of a choice that `events` has begun."""

    def error_event(self, error: RequestError) -> str: ...


def event_response(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers=_HEADERS)
    if request.version < HttpVersion11:
        response.force_close()  # Nothing else marks the end there, and aiohttp would grant a keep-alive.
    return response


async def stream_answer(
    request: web.Request, answer: Answer, form: EventFormat, headers: Mapping[str, str], outbox: Outbox
) -> web.StreamResponse:
    """Raises the answer's error if nothing has been sent yet, and otherwise sends it as the last event."""
    response = event_response(request)
    response.headers.update(headers)
    keepalive = _Keepalive(answer)
    try:
        while True:
            deltas = await answer.news()
            outbox.flush()
            ended, error = answer.ended, answer.error
            if error and not response.prepared:
                raise error
            events = form.events(deltas, answer) + (form.error_event(error) if error else "")
            if not response.prepared:
                await response.prepare(request)
            if ended:
                await response.write_eof(events.encode())
                return response
            await response.write(events.encode() or b": waiting\n\n")
            answer.shortcut = answer.shortcut or _shortcut(request, response, form, outbox)
    finally:
        answer.shortcut = None
        keepalive.timer.cancel()


def _shortcut(
    request: web.Request, response: web.StreamResponse, form: EventFormat, outbox: Outbox
) -> Callable[[int, str], bool] | None:
    """Writes a chunk to the connection itself, since waking the handler costs more than a token's own work.

    It declines while the client is behind, which leaves the waiting to the handler.
    """
    transport = request.transport
    if transport is None or response.headers.get(hdrs.TRANSFER_ENCODING) != "chunked":
        return None

    def send(choice: int, text: str) -> bool:
        if transport.get_write_buffer_size():
            return False
        event = form.text_event(choice, text).encode()
        outbox.add(transport, b"%x\r\n%b\r\n" % (len(event), event))
        return True

    return send


class _Keepalive:
    """One timer for the whole stream costs less than a timeout around each token."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._wait()

    def _wait(self) -> None:
        self._answer.active = False
        self.timer = asyncio.get_running_loop().call_later(KEEPALIVE_SECONDS, self._check)

    def _check(self) -> None:
        if not self._answer.active:
            self._answer.wake()
        self._wait()
