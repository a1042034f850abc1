"""Rules for a prefill worker's bulk connections, if it offers them."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.message import DecodeError

from tercet.conform.errors import NotTestedError, ViolationError, require
from tercet.conform.pages import joined_kv
from tercet.conform.rules.base import RuleList
from tercet.conform.worker import WorkerUnderTest
from tercet_proto.frames import MAX_FRAME_BYTES
from tercet_proto.transport import SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb

RULES = RuleList()

_RIGHT_PAGES = ("describe", "frames", "page-layout", "page-rope", "page-values")
_SECRET_BYTES = _KEY_BYTES = 16
_NONCE_BYTES = 12
_MAX_LENGTH = MAX_FRAME_BYTES + 4096
_TRIES = 3
"""The worker waits only half a second for a connection, and this machine may be busy."""


@RULES.add(*_RIGHT_PAGES)
async def bulk_frames(worker: WorkerUnderTest) -> None:
    """After the secret and bulk_taken, the pages come on the connection, each frame after its length."""
    for _ in range(_TRIES):
        if await _call(worker, authentic=True):
            return
    raise NotTestedError("it took no connection; its port may be blocked")


@RULES.add(*_RIGHT_PAGES, "bulk-frames")
async def bulk_secret(worker: WorkerUnderTest) -> None:
    """A connection with another secret is not taken, and the pages come on the call."""
    await _call(worker, authentic=False)


@RULES.add("describe")
async def bulk_keys(worker: WorkerUnderTest) -> None:
    """With mutual TLS, each offer has a key of its own, and a plain connection is never offered."""
    if worker.trust.tls_dir is None:
        raise NotTestedError("start the worker with a certificate, and give that with --tls")
    require(not await _offer(worker, bulk=True), "it offers a plain bulk connection")
    first, second = [await _offer(worker, encrypted_bulk=True) for _ in range(2)]
    if not (first and second):
        raise NotTestedError("it offers no bulk connection")
    require(first.key != second.key, "two offers have the same key")
    require(first.key != first.secret, "the key is the secret, which is sent in the clear")


async def _offer(worker: WorkerUnderTest, **fields: Any) -> pb.BulkOffer | None:
    call = worker.prefill_call(**fields)
    first = await anext(aiter(call), pb.KvFrame())
    call.cancel()
    return first.bulk_offer if first.HasField("bulk_offer") else None


async def _call(worker: WorkerUnderTest, *, authentic: bool) -> bool:
    """Makes a Prefill call and checks its pages. Returns whether they came on the bulk connection."""
    async with AsyncExitStack() as stack:
        encrypted = worker.trust.tls_dir is not None
        call = worker.prefill_call(bulk=not encrypted, encrypted_bulk=encrypted)
        stack.callback(call.cancel)
        frames = aiter(call)
        if not (first := await anext(frames, pb.KvFrame())).HasField("bulk_offer"):
            raise NotTestedError("it offers no bulk connection")
        port, secret = first.bulk_offer.port, first.bulk_offer.secret
        require(0 < port < 2**16 and len(secret) == _SECRET_BYTES, "the offer has a bad port or secret")
        key = first.bulk_offer.key if encrypted else None
        require(key is None or len(key) == _KEY_BYTES, "the offer has a bad key, or none")
        reader = None
        with suppress(OSError):
            async with asyncio.timeout(SILENCE_SECONDS):
                reader, writer = await asyncio.open_connection(worker.host, port)
            stack.callback(writer.transport.abort)
            writer.write(secret if authentic else bytes(byte ^ 1 for byte in secret))
        second = await anext(frames, pb.KvFrame())
        require(not (first.data or second.data), "the offer or the frame after it has data")
        sent_secret = authentic and reader
        require(sent_secret or not second.bulk_taken, "bulk_taken is set, but the secret was not sent")
        sent = [frame async for frame in (_read(reader, key) if reader and second.bulk_taken else frames)]
    await worker.expected.require_kv(joined_kv(worker.assemble(sent, range(worker.expected.pages))))
    return second.bulk_taken


async def _read(reader: asyncio.StreamReader, key: bytes | None) -> AsyncIterator[pb.KvFrame]:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        for number in itertools.count():
            length = int.from_bytes(prefix := await reader.readexactly(4), "little")
            require(length <= _MAX_LENGTH, f"a frame's length is {length}")
            message = await reader.readexactly(length)
            try:
                if key:
                    message = AESGCM(key).decrypt(number.to_bytes(_NONCE_BYTES, "little"), message, prefix)
                yield pb.KvFrame.FromString(message)
            except InvalidTag:
                raise ViolationError(f"frame {number} does not decrypt with the offer's key") from None
            except DecodeError:
                raise ViolationError("what came on the connection is no KvFrame") from None
