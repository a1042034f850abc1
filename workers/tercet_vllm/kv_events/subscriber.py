"""Reads one engine's numbered batches of KV events in order, and asks again for any that were dropped."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio

from tercet_vllm.kv_events.pages import CachedPages

log = logging.getLogger("vllm.tercet")  # Only loggers below vLLM's own have a handler.

REPLAY_SECONDS = 5.0
_END_OF_REPLAY = -1


class Subscriber:
    """Keeps `pages` current, and calls `on_batch` after each batch."""

    def __init__(self, endpoint: str, replay: str, pages: CachedPages, on_batch: Callable[[], None]) -> None:
        self._endpoint, self._replay_endpoint = endpoint, replay
        self._pages, self._on_batch = pages, on_batch
        self._next = 0
        self._warned = False

    async def run(self) -> None:
        """An engine in another pod never appears at the endpoint, so its pages stay empty and incomplete."""
        with _connected(zmq.SUB, self._endpoint) as socket:
            socket.subscribe(b"")
            while True:
                number, batch = await _receive(socket)
                if number < self._next:  # A new engine has taken the endpoint.
                    self._pages.clear(missed=False)
                    self._next = 0
                if number > self._next:
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._catch_up(number), REPLAY_SECONDS)
                self._apply(number, batch)

    async def _catch_up(self, until: int) -> None:
        """vLLM resends all that it still has. Batches from `until` on arrive by subscription as well."""
        with _connected(zmq.DEALER, self._replay_endpoint) as socket:
            await socket.send_multipart([b"", self._next.to_bytes(8, "big")])
            while self._next < until:
                number, batch = await _receive(socket)
                if number == _END_OF_REPLAY or number >= until:
                    break
                self._apply(number, batch)

    def _apply(self, number: int, batch: bytes) -> None:
        if number != self._next:
            self._on_missed(f"batches {self._next} to {number - 1} were lost")
        self._next = number + 1
        try:
            for event in msgspec.msgpack.decode(batch)[1]:
                self._pages.apply(event)
        except Exception as error:  # Another release may write anything. The error's text may quote a prompt.
            self._on_missed(f"a batch could not be read ({type(error).__name__})")
        self._on_batch()

    def _on_missed(self, reason: str) -> None:
        self._pages.clear(missed=True)
        if not self._warned:
            self._warned = True
            log.warning("Gateways will estimate what this server caches, since of its KV events %s", reason)


def _connected(kind: int, endpoint: str) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = 0
    socket.connect(endpoint)
    return socket


async def _receive(socket: zmq.asyncio.Socket) -> tuple[int, bytes]:
    await asyncio.sleep(0)  # A receive does not yield while messages wait, and requests share this loop.
    *_, number, batch = await socket.recv_multipart()
    return int.from_bytes(number, "big", signed=True), batch
