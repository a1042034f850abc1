"""Sending a completion as server-sent events.

The status line waits for the first token, so that nearly every failure can still be an HTTP error. After a
long silence a comment goes out instead, which keeps proxies and clients from timing out.
"""

import asyncio
from collections.abc import Callable, Mapping

from aiohttp import hdrs, web

from tercet_gateway.http.common import sse
from tercet_gateway.http.completions.outbox import Outbox
from tercet_gateway.http.completions.reply import CompletionReplyBase
from tercet_gateway.serving.request_output import RequestOutput


async def stream_answer(
    request: web.Request,
    output: RequestOutput,
    reply: CompletionReplyBase,
    headers: Mapping[str, str],
    outbox: Outbox,
) -> web.StreamResponse:
    """Raises the answer's error if nothing has been sent yet, and otherwise sends it as the last event."""
    response = sse.event_response(request)
    response.headers.update(headers)
    keepalive = _Keepalive(output)
    try:
        while True:
            deltas = await output.next_deltas()
            outbox.flush()
            ended, error = output.ended, output.error
            if error and not response.prepared:
                raise error
            events = reply.events(deltas, output) + (reply.error_event(error) if error else "")
            if not response.prepared:
                await response.prepare(request)
            if ended:
                await response.write_eof(events.encode())
                return response
            await response.write(events.encode() or b": waiting\n\n")
            output.try_send_now = output.try_send_now or _shortcut(request, response, reply, outbox)
    finally:
        output.try_send_now = None
        keepalive.timer.cancel()


def _shortcut(
    request: web.Request, response: web.StreamResponse, reply: CompletionReplyBase, outbox: Outbox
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
        event = reply.text_event(choice, text).encode()
        outbox.add(transport, b"%x\r\n%b\r\n" % (len(event), event))
        return True

    return send


class _Keepalive:
    """One timer for the whole stream costs less than a timeout around each token."""

    def __init__(self, output: RequestOutput) -> None:
        self._answer = output
        self._wait()

    def _wait(self) -> None:
        self._answer.active = False
        self.timer = asyncio.get_running_loop().call_later(sse.KEEPALIVE_SECONDS, self._check)

    def _check(self) -> None:
        if not self._answer.active:
            self._answer.wake()
        self._wait()
