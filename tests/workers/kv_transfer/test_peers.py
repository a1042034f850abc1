"""What a worker remembers of the peers that it gets pages from."""

import asyncio
from contextlib import nullcontext

import pytest

from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.kv_transfer import peers as remembering

PEER = pb.Peer(address="127.0.0.1:1", instance="one")


@pytest.mark.parametrize("handoffs_go_on", [False, True])
async def test_a_peer_that_was_slow_once_is_tried_again(monkeypatch, handoffs_go_on):
    monkeypatch.setattr(remembering, "IDLE_SECONDS", 0.01)
    peers = remembering.PeerChannels()
    with peers.channel(PEER):
        peers.record_fetch(PEER, 0, 1.0)
    assert peers.fetch_seconds(PEER, 8192) > 1
    closing = asyncio.create_task(peers.close_idle())
    try:
        with peers.channel(PEER) if handoffs_go_on else nullcontext():
            async with asyncio.timeout(5):
                while peers.fetch_seconds(PEER, 8192):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
    finally:
        closing.cancel()
