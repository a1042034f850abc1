"""Encrypts the frames of a bulk connection in a pool that has mutual TLS.

Each connection has a random key of its own, which travels in the gRPC call and so under mutual TLS. Frames go
one way. Each is one AES-128-GCM message, with its number as the nonce and its length as associated data. TLS
on the connection itself has records of 16 KiB, and handling those costs as much as all the rest of a handoff.
"""

import itertools

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tercet_proto.encodings import Data
from tercet_proto.frames import FrameError

KEY_BYTES = 16
LENGTH_BYTES = 4
_NONCE_BYTES = 12
_TAG_BYTES = 16


def length_prefix(length: int) -> bytes:
    """The bytes that precede each message on a bulk connection."""
    return length.to_bytes(LENGTH_BYTES, "little")


class FrameCipher:
    """One end of one connection. A frame that was changed, repeated or moved does not decrypt."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)
        self._nonces = (number.to_bytes(_NONCE_BYTES, "little") for number in itertools.count())

    def encrypt(self, frame: bytes) -> bytes:
        return self._cipher.encrypt(next(self._nonces), frame, length_prefix(len(frame) + _TAG_BYTES))

    def decrypt(self, message: Data) -> bytes:
        try:
            return self._cipher.decrypt(next(self._nonces), message, length_prefix(len(message)))
        except InvalidTag:
            raise FrameError("a frame on the bulk connection fails authentication") from None
