"""Sets up bulk connections: plain TCP for the frames of one call, which avoids gRPC's copies and threads.

The gRPC call still decides how long the pages are held. It offers the connection, says whether it is used,
and carries the status. If no connection can be set up, or once it ends, frames are read from the call.
With mutual TLS, the frames on the connection are encrypted.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, nullcontext, suppress

from tercet_core.runtime.sockets import listening_socket
from tercet_proto.frames import FrameError
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.kv_transfer.bulk_stream import KEY_BYTES, BulkSender

log = logging.getLogger(__name__)

WriteFrame = Callable[[bytes], Awaitable[None]]
"""Sends a serialised `KvFrame`."""

CONNECT_SECONDS = 0.5
_SECRET_BYTES = 16


class BulkListener:
    """The sender's end. It opens its port at the first offer, after the fixed ports have been bound."""

    def __init__(self, host: str, *, encrypts: bool = False) -> None:
        self._encrypts = encrypts
        self._host = host
        self._port = 0
        self._server: asyncio.Server | None = None
        self._opening = asyncio.Lock()
        self._offers: dict[bytes, asyncio.Future[asyncio.StreamWriter]] = {}

    def is_wanted(self, request: pb.PrefillRequest) -> bool:
        """Whether the caller asks for the kind of connection that this listener offers."""
        return request.encrypted_bulk if self._encrypts else request.bulk

    @asynccontextmanager
    async def offer(self, write: WriteFrame, *, wanted: bool = True) -> AsyncIterator[WriteFrame]:
        """Given the call's `write`, yield the one to use, which raises OSError if the connection breaks."""
        if not (wanted and await self._open()):
            yield write
            return
        secret = secrets.token_bytes(_SECRET_BYTES)
        key = secrets.token_bytes(KEY_BYTES) if self._encrypts else b""
        taken = self._offers[secret] = asyncio.get_running_loop().create_future()
        try:
            offer = pb.BulkOffer(port=self._port, secret=secret, key=key)
            await write(pb.KvFrame(bulk_offer=offer).SerializeToString())
            await asyncio.wait([taken], timeout=CONNECT_SECONDS)
            self._offers.pop(secret, None)
            await write(pb.KvFrame(bulk_taken=taken.done()).SerializeToString())
            if taken.done() and taken.result().is_closing():
                raise ConnectionResetError
            with closing(BulkSender(taken.result(), key)) if taken.done() else nullcontext(write) as chosen:
                yield chosen
        finally:
            self._offers.pop(secret, None)
            if taken.done():
                taken.result().transport.abort()

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _open(self) -> bool:
        async with self._opening:
            if not self._server:
                try:
                    listening = listening_socket(self._host, 0)
                except OSError as error:
                    log.warning("cannot listen for bulk connections, so pages go by gRPC: %s", error)
                    return False
                self._port = listening.getsockname()[1]
                self._server = await asyncio.start_server(self._admit, sock=listening)
        return True

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            async with asyncio.timeout(CONNECT_SECONDS):
                secret = await reader.readexactly(_SECRET_BYTES)
            if not writer.is_closing() and (taken := self._offers.pop(secret, None)):
                # So that a frame is with the kernel once it is drained, and an abort does not lose it.
                writer.transport.set_write_buffer_limits(0)
                taken.set_result(writer)
                return
        writer.transport.abort()


async def connect(address: str, offer: pb.BulkOffer) -> socket.socket | None:
    """The receiver's end, or None. It connects to the call's host, so an offer cannot name another."""
    if not 0 < offer.port < 1 << 16 or len(offer.secret) != _SECRET_BYTES:
        raise FrameError("a bulk offer has a bad port or secret")
    loop, host = asyncio.get_running_loop(), address.rpartition(":")[0].strip("[]")
    with suppress(OSError):
        async with asyncio.timeout(CONNECT_SECONDS):
            for family, *_, target in await loop.getaddrinfo(host, offer.port, type=socket.SOCK_STREAM):
                with suppress(OSError), socket.socket(family) as attempt:
                    attempt.setblocking(False)
                    await loop.sock_connect(attempt, target)
                    await loop.sock_sendall(attempt, offer.secret)
                    return attempt.dup()
    return None
