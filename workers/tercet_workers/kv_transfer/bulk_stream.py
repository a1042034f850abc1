"""The two ends of an open bulk connection, which carry length-prefixed and perhaps encrypted frames.

The copy thread uses them directly, so a page goes between the back end and the socket on one core. Passing
each page between threads halves a handoff's rate. All transfers share that thread, so each takes it for a
short time slice, and waits on the event loop when its peer stalls.
"""

import asyncio
import itertools
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tercet_proto.encodings import Data
from tercet_proto.frames import MAX_FRAME_BYTES, FrameError

KEY_BYTES = 16
SLICE_SECONDS, SLICE_PAGES = 0.03, 64
"""The limits of a transfer's time slice on the copy thread. At 10 ms, a handoff loses a sixth of its rate."""
_STALL_MILLISECONDS = 2
_MAX_LENGTH = MAX_FRAME_BYTES + 4096
_LENGTH_BYTES, _NONCE_BYTES, _TAG_BYTES = 4, 12, 16

_Buffers = list[memoryview]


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


class _BulkEnd:
    """A non-blocking socket for one thread at a time, which the event loop may close at any moment."""

    def __init__(self, connection: socket.socket, key: bytes, ready_event: int) -> None:
        self._socket = connection
        self._cipher = FrameCipher(key) if key else None
        self._lock = threading.Lock()  # Or a system call could reach the next socket to get this descriptor.
        self._poll = select.poll()
        self._poll.register(connection, ready_event)

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _transfer(self, call: Callable[[_Buffers], int], buffers: _Buffers, deadline: float) -> bool:
        """Send or fill `buffers`, and remove what is done. False if the peer stalls, or time is up."""
        while buffers:
            try:
                with self._lock:
                    count = call(buffers)
            except BlockingIOError:
                if time.monotonic() < deadline and self._poll.poll(_STALL_MILLISECONDS):
                    continue
                return False
            if not count:
                raise ConnectionResetError
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if count:
                buffers[0] = buffers[0][count:]
        return True


class BulkSender(_BulkEnd):
    """The sending end. Calling it sends a frame from the event loop, and raises OSError if that fails."""

    def __init__(self, writer: asyncio.StreamWriter, key: bytes) -> None:
        super().__init__(writer.get_extra_info("socket").dup(), key, select.POLLOUT)
        self._socket.setblocking(False)
        self._writer = writer
        self._unsent: _Buffers = []

    async def __call__(self, frame: bytes) -> None:
        self.send_now([frame], deadline=0)
        await self.flush()

    def send_now(self, frames: Iterable[bytes], deadline: float) -> bool:
        """Send what the peer takes. False means that the time slice is over, and `flush` sends the rest."""
        for frame in frames:
            message = self._cipher.encrypt(frame) if self._cipher else frame
            self._unsent += map(memoryview, (_length_prefix(len(message)), message))
        with suppress(OSError):  # `flush` meets the error again.
            self._transfer(self._socket.sendmsg, self._unsent, deadline)
        return not self._unsent and time.monotonic() < deadline

    async def flush(self) -> None:
        """Wait until the kernel has every byte, so that `send_now` may follow."""
        if self._writer.is_closing():
            raise ConnectionResetError
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            self._writer.writelines(unsent)
            await self._writer.drain()
        await asyncio.sleep(0)  # A reader that keeps up must not stall every other call.


class BulkReceiver(_BulkEnd):
    """The receiving end."""

    def __init__(self, connection: socket.socket, key: bytes) -> None:
        super().__init__(connection, key, select.POLLIN)
        self.ended = False
        self._expect(_LENGTH_BYTES, is_length=True)

    async def wait_for_data(self) -> None:
        loop, readable, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._socket.fileno()
        loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)

    def read_now(self, deadline: float = 0) -> Data | None:
        """The next serialised `KvFrame`, or None if it has not all arrived or the connection has `ended`."""
        try:
            while self._transfer(lambda rest: self._socket.recv_into(rest[0]), self._unfilled, deadline):
                if not self._is_length:
                    message = self._buffer
                    self._expect(_LENGTH_BYTES, is_length=True)
                    return self._cipher.decrypt(message) if self._cipher else message
                self._expect(int.from_bytes(self._buffer, "little"), is_length=False)
        except OSError:
            self.ended = True
        return None

    def _expect(self, size: int, *, is_length: bool) -> None:
        if size > _MAX_LENGTH:
            raise FrameError(f"a frame of {size} bytes is too long")
        self._is_length = is_length
        self._buffer = np.empty(size, np.uint8).data  # A bytearray would first be zeroed.
        self._unfilled: _Buffers = [self._buffer] if size else []
