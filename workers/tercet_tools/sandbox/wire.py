"""The messages between the worker and a call's supervisor. The untrusted code never holds their socket.

The worker sends `(folder, code)`. The supervisor sends its pid before the code can run. After cleaning up, it
sends the fields of a `SandboxResult` or an error message. The worker cancels by closing its side.
"""

import marshal
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")

READY = b"ready"
"""Sent by the launcher, and by a confined process, once it is set up. Any other message is an error."""


def pack(message: Any) -> bytes:
    body = marshal.dumps(message)
    return _LENGTH.pack(len(body)) + body


def unpack(data: bytes) -> list[Any]:
    """The messages that arrived whole."""
    messages, start = [], _LENGTH.size
    while start <= len(data):
        end = start + _LENGTH.unpack_from(data, start - _LENGTH.size)[0]
        if end > len(data):
            break
        messages.append(marshal.loads(data[start:end]))
        start = end + _LENGTH.size
    return messages


def receive(peer: socket.socket) -> Any:
    """Blocks for one message. Raises `EOFError`."""
    (length,) = _LENGTH.unpack(_exactly(peer, _LENGTH.size))
    return marshal.loads(_exactly(peer, length))


def _exactly(peer: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (piece := peer.recv(length - len(data))):
            raise EOFError
        data += piece
    return data
