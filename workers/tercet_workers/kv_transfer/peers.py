"""The gRPC channels to the workers that this one gets pages from.

A channel belongs to an address, an instance id and this worker's certificate. So a replacement behind the
same address gets a fresh connection, as does every peer after a renewal, and the old one closes once idle.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import grpc

from tercet_core.runtime.credentials import PoolCredentials
from tercet_proto.transport import open_channel
from tercet_proto.v1 import worker_pb2 as pb

IDLE_SECONDS = 30.0
BULK_RETRY_SECONDS = 300.0
_CALL_SECONDS = 0.02
"""The fixed cost of a call to a busy peer. It is left out of the estimate of that peer's speed."""


class PeerChannels:
    """A channel to each peer, with how fast it has been and whether bulk connections to it work."""

    def __init__(self, credentials: PoolCredentials | None = None) -> None:
        self._credentials = credentials or PoolCredentials()
        self._channels: dict[Hashable, grpc.aio.Channel] = {}
        self._calls: Counter[Hashable] = Counter()
        self._recent: set[Hashable] = set()
        self._no_bulk_until: dict[tuple[str, str], float] = {}
        self._seconds_per_byte: dict[tuple[str, str], float] = {}
        self._measured: set[tuple[str, str]] = set()

    @contextmanager
    def channel(self, peer: pb.Peer) -> Iterator[grpc.aio.Channel]:
        name = (peer.address, peer.instance, self._credentials.tls)
        if name not in self._channels:
            self._channels[name] = open_channel(peer.address, self._credentials)
        self._calls[name] += 1
        try:
            yield self._channels[name]
        finally:
            self._calls -= Counter([name])
            self._recent.add(name)

    @property
    def encrypts(self) -> bool:
        return self._credentials.tls is not None

    def bulk_may_work(self, peer: pb.Peer) -> bool:
        return time.monotonic() >= self._no_bulk_until.get((peer.address, peer.instance), 0)

    def bulk_failed(self, peer: pb.Peer) -> None:
        """Skip bulk connections for a while, since each try at a blocked port delays a handoff."""
        self._no_bulk_until[peer.address, peer.instance] = time.monotonic() + BULK_RETRY_SECONDS

    def fetch_seconds(self, peer: pb.Peer, size: int) -> float:
        """Estimate a fetch of `size` bytes. With no recent fetch from that peer, this is 0."""
        return size * self._seconds_per_byte.get((peer.address, peer.instance), 0)

    def record_fetch(self, peer: pb.Peer, size: int, seconds: float) -> None:
        name = (peer.address, peer.instance)
        latest = max(0, seconds - _CALL_SECONDS) / max(size, 1)
        self._seconds_per_byte[name] = (latest + self._seconds_per_byte.get(name, 0)) / 2
        self._measured.add(name)

    async def close_idle(self) -> None:
        """Close unused channels and forget old measurements, until cancelled."""
        while True:
            await asyncio.sleep(IDLE_SECONDS)
            idle = self._channels.keys() - self._calls.keys() - self._recent
            self._recent.clear()
            now = time.monotonic()
            self._no_bulk_until = {name: end for name, end in self._no_bulk_until.items() if end > now}
            self._seconds_per_byte = {name: self._seconds_per_byte[name] for name in self._measured}
            self._measured.clear()
            for channel in [self._channels.pop(name) for name in idle]:
                await channel.close()
