"""What the worker and a warden say on a call's socket. The code never holds that socket.

The worker sends `(folder, code)`. The warden sends its pid before the code can run, and when the call is
cleared away, the fields of an `Outcome` or the text of a failure. The worker cancels by ending its side.
"""

import marshal
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")

READY = b"ready"
"""What the launcher, and later the code's process, sends once it is set up. Anything else says why not."""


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
