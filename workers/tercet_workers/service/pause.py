"""Keeps the KV of a sequence cached while it waits for a tool. It holds no page and no batch slot.

For a short wait its pages are the last to leave the hot tier. For a long one they are the first, and are
prefetched shortly before the wait should end. The lower tiers evict other pages before these.
"""

import asyncio
from contextlib import suppress

from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.kv_transfer.pull import KvPullRequest
from tercet_workers.scheduling.sequence import Sequence
from tercet_workers.service.messages import paused_sequence
from tercet_workers.service.prefill import PromptRun

SHORT_SECONDS = 2.0
_LEAD_SECONDS = 0.5


class PauseHandler:
    """Serves one Pause, until the gateway cancels it."""

    def __init__(self, pause: pb.Pause, engine: Engine, peers: PeerChannels) -> None:
        """Raises RefusedRequestError."""
        self._sequence = paused_sequence(pause, engine.model.info)
        self._keys = self._sequence.keys(self._sequence.reusable_pages)
        self._engine = engine
        self._peers = peers
        engine.cache.store.hints.protect(self, self._keys)
        engine.cache.hot.retain(self._keys)
        self._task = asyncio.create_task(self._wait(pause.seconds))

    def cancel(self) -> None:
        self._task.cancel()
        self._engine.cache.store.hints.release(self)
        self._engine.cache.hot.end_retention(self._keys, offload_first=False)

    async def _wait(self, seconds: float) -> None:
        cache = self._engine.cache
        if not cache.store.exists:
            return  # With no lower tier, pages that left the hot tier would be lost.
        if seconds > SHORT_SECONDS:
            cache.hot.end_retention(self._keys, offload_first=True)
            await asyncio.sleep(seconds - _LEAD_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(SHORT_SECONDS):
                    await self._prefetch()
            cache.hot.retain(self._keys)
        await asyncio.sleep(SHORT_SECONDS)
        cache.hot.end_retention(self._keys, offload_first=True)

    async def _prefetch(self) -> None:
        """Load the pages into the hot tier. This runs as flex work, so it uses only memory that is spare."""
        cache, paused = self._engine.cache, self._sequence
        pages = next((number for number, key in enumerate(self._keys) if key not in cache), len(self._keys))
        if tokens := paused.tokens[: pages * PAGE_TOKENS]:
            sequence = Sequence(tokens, len(tokens), paused.root_key, flex=True)
            with PromptRun(KvPullRequest(self._engine, self._peers, sequence), counts_hits=False) as run:
                while sequence.pending and not run.lost_pages:
                    await run.changed.wait()
                    run.changed.clear()
