"""The messages between the worker and a call's supervisor. The untrusted code never holds their socket.

The worker sends `(folder, code)`. The supervisor sends its pid before the code can run. After cleaning up, it
sends the fields of a `SandboxResult` or an error message. The worker cancels by closing its side.
Each is one `marshal` value. That is unsafe for untrusted bytes, so the code's output travels only as strings.
"""

import io
import marshal
from contextlib import suppress
from typing import Any

READY = b"ready"
"""Sent by the launcher, and by a confined process, once it is set up. Any other message is an error."""


def unpack(data: bytes | bytearray) -> list[Any]:
    """The messages that arrived whole."""
    messages, stream = [], io.BytesIO(data)
    with suppress(EOFError):
        while True:
            messages.append(marshal.load(stream))
    return messages
