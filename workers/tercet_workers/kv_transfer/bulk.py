"""Bulk connections: plain TCP for the frames of one call, which avoids gRPC's copies and threads.

The gRPC call still decides how long the pages are held. It offers the connection, says whether it is used,
and carries the status. If no connection can be set up, or once it ends, frames are read from the call.
With mutual TLS, the frames on the connection are encrypted.
"""

import asyncio
import itertools
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tercet_proto.encodings import Data
from tercet_proto.frames import MAX_FRAME_BYTES, FrameError
from tercet_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

WriteFrame = Callable[[bytes], Awaitable[None]]
"""Sends a serialised `KvFrame`."""

CONNECT_SECONDS = 0.5
_SECRET_BYTES = 16
_MAX_LENGTH = MAX_FRAME_BYTES + 4096
KEY_BYTES = 16
_LENGTH_BYTES = 4
_NONCE_BYTES = 12
_TAG_BYTES = 16


def _length_prefix(length: int) -> bytes:
    """The bytes that precede each message on a bulk connection."""
    return length.to_bytes(_LENGTH_BYTES, "little")


class FrameCipher:
    """Encrypts or decrypts the frames of one connection. One that was changed, repeated or moved fails.

    Each connection has a random key, which travels in the gRPC call and so under mutual TLS. Frames go one
    way. Each is one AES-128-GCM message, with its number as the nonce and its length as associated data. TLS
    on the connection itself has 16 KiB records, whose handling costs as much as all the rest of a handoff.
    """

    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)
        self._nonces = (number.to_bytes(_NONCE_BYTES, "little") for number in itertools.count())

    def encrypt(self, frame: bytes) -> bytes:
        return self._cipher.encrypt(next(self._nonces), frame, _length_prefix(len(frame) + _TAG_BYTES))

    def decrypt(self, message: Data) -> bytes:
        try:
            return self._cipher.decrypt(next(self._nonces), message, _length_prefix(len(message)))
        except InvalidTag:
            raise FrameError("a frame on the bulk connection fails authentication") from None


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
            yield _sender(taken.result(), key) if taken.done() else write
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
                    listening = _listen(self._host)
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


def _listen(host: str) -> socket.socket:
    """As in gRPC, either wildcard address means both IPv4 and IPv6."""
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _sender(writer: asyncio.StreamWriter, key: bytes) -> WriteFrame:
    if not key:
        return partial(_send, writer)
    cipher = FrameCipher(key)
    return lambda frame: _send(writer, cipher.encrypt(frame))


async def _send(writer: asyncio.StreamWriter, frame: bytes) -> None:
    if writer.is_closing():
        raise ConnectionResetError
    writer.writelines((_length_prefix(len(frame)), frame))
    await writer.drain()
    await asyncio.sleep(0)  # A reader that keeps up must not stall every other call.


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


async def receive(connection: socket.socket) -> memoryview | None:
    """The next serialised `KvFrame`, still encrypted if it was, or None if the connection ends first."""
    await asyncio.sleep(0)  # A sender that keeps ahead must not stall the worker's streams.
    try:
        length = int.from_bytes(await _read(connection, _LENGTH_BYTES), "little")
        if length > _MAX_LENGTH:
            raise FrameError(f"a frame of {length} bytes is too long")
        return await _read(connection, length)
    except OSError:
        return None


async def _read(connection: socket.socket, size: int) -> memoryview:
    rest = whole = np.empty(size, np.uint8).data  # A bytearray would first be filled with zeros.
    while rest:
        try:
            count = connection.recv_into(rest)
        except BlockingIOError:
            count = await asyncio.get_running_loop().sock_recv_into(connection, rest)
        if not count:
            raise ConnectionResetError
        rest = rest[count:]
    return whole
