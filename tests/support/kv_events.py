"""KV events in vLLM's format, and a publisher of them that can lose some. tests_vllm has real ones."""

import asyncio
import hashlib
from contextlib import asynccontextmanager

import msgspec
import zmq
import zmq.asyncio

from tercet_proto.keys import SHORT_KEY_BYTES, page_keys, root_key

ROOT = root_key(b"weights", "tenant")


def short_keys(tokens, root=ROOT):
    return [key[:SHORT_KEY_BYTES] for key in page_keys(root, tokens)]


def block_hashes(tokens, size, root=ROOT):
    ends = range(size, len(tokens) + 1, size)
    return [int.from_bytes(hashlib.sha256(root + repr(tokens[:end]).encode()).digest()[:8]) for end in ends]


def stored(tokens, size=32, start=0, root=ROOT, **fields):
    """The event for a prompt's whole blocks, from block `start` on."""
    hashes = block_hashes(tokens, size, root)
    return {
        "type": "BlockStored",
        "block_hashes": hashes[start:],
        "parent_block_hash": hashes[start - 1] if start else None,
        "token_ids": tokens[start * size : len(hashes) * size],
        "block_size": size,
        "medium": "GPU",
        "extra_keys": [None if number else [root.hex()] for number in range(start, len(hashes))],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    } | fields


def offloaded(block_hash, **fields):
    """The warm tier's event, which has no tokens."""
    empty = {"parent_block_hash": None, "token_ids": [], "block_size": 0}
    return (
        {"type": "BlockStored", "block_hashes": [block_hash], "medium": "CPU", "group_idx": 0}
        | empty
        | fields
    )


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU", "group_idx": 0} | fields


class Publisher:
    """One engine's sockets. `kept` is what it can replay."""

    def __init__(self, socket):
        self.number, self.kept, self._socket = 0, {}, socket

    async def subscribed(self):
        await self._socket.recv()

    async def publish(self, *events, lost=False):
        frames = [b"", self.number.to_bytes(8, "big"), msgspec.msgpack.encode([0.0, events, 0])]
        self.kept[self.number] = frames
        self.number += 1
        if not lost:
            await self._socket.send_multipart(frames)

    async def replay(self, router):
        while True:
            client, _, start = await router.recv_multipart()
            batches = [frames for number, frames in self.kept.items() if number >= int.from_bytes(start)]
            for frames in (*batches, [b"", b"\xff" * 8, b""]):
                await router.send_multipart([client, b"", *frames])


@asynccontextmanager
async def publishing(endpoint, replay):
    context = zmq.asyncio.Context.instance()
    with context.socket(zmq.XPUB) as socket, context.socket(zmq.ROUTER) as router:
        socket.linger = router.linger = 0
        socket.bind(endpoint)
        router.bind(replay)
        publisher = Publisher(socket)
        publisher.replaying = asyncio.create_task(publisher.replay(router))
        try:
            yield publisher
        finally:
            publisher.replaying.cancel()
