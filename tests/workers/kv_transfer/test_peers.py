"""What a worker remembers of the peers that it gets pages from."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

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


async def test_a_renewed_certificate_gets_a_new_channel_and_the_old_one_closes_after_its_calls(monkeypatch):
    monkeypatch.setattr(remembering, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(remembering, "open_channel", lambda *_: AsyncMock())
    credentials = SimpleNamespace(tls="first")
    peers = remembering.PeerChannels(credentials)
    closing = asyncio.create_task(peers.close_idle())
    with peers.channel(PEER) as old:
        credentials.tls = "renewed"
        await asyncio.sleep(0.05)
        assert not old.close.called
    with peers.channel(PEER) as new:
        async with asyncio.timeout(5):
            while not old.close.called:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        assert new is not old
        assert not new.close.called
    closing.cancel()
