"""Reads one model's pages from whichever tier has them, and offloads hot pages before memory runs short.

It runs on the event loop, and awaits every copy, so that streams go on meanwhile.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from itertools import takewhile

from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_cache.manager import KVCacheManager
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.kv_cache.read_ahead import read_ahead


class TieredCache:
    """One model's hot tier, together with the warm and cold tiers that all models share."""

    def __init__(self, hot: KVCacheManager, store: OffloadStore, wanted_ready: Callable[[], int]) -> None:
        """`wanted_ready` says how many hot pages the scheduler wants to be able to allocate."""
        self.hot = hot
        self.store = store
        self._wanted_ready = wanted_ready
        self._offload_requested = asyncio.Event()

    def __contains__(self, key: object) -> bool:
        return key in self.hot or key in self.store

    async def read(self, keys: Sequence[bytes]) -> AsyncGenerator[StoredPage, None]:
        """Yield the pages in order, until one is in no tier."""
        async with aclosing(read_ahead(self._get, takewhile(self.__contains__, keys))) as pages:
            async for page in pages:
                if page is None:
                    return
                yield page

    async def ensure_offloaded(self, key: bytes) -> bool:
        """Copy a hot page to the lower tiers, unless they have it. Returns whether they have it now."""
        if key not in self.store and (page := (await self.hot.read([key])).get(key)):
            await self.store.put(key, page)
        return key in self.store

    def request_offload(self) -> None:
        """Start offloading, if too few pages are ready. This is only a hint, so it does not take the lock."""
        if self.hot.pool.ready < min(self.hot.pool.available, self._wanted_ready()):
            self._offload_requested.set()

    async def run_offloading(self) -> None:
        """Offload pages whenever that is requested, until cancelled."""
        while True:
            await self._offload_requested.wait()
            if keys := self.hot.next_to_offload(self._wanted_ready()):
                await self._offload(keys)
                await asyncio.sleep(0)
            else:
                self._offload_requested.clear()

    async def _offload(self, keys: list[bytes]) -> None:
        pages = {key: page for key in keys if (page := self.store.in_memory(key))}
        pages |= await self.hot.read([key for key in keys if key not in pages])
        for key in keys:
            if self.hot.mark_offloaded(key):
                await self.store.put(key, pages[key])

    async def _get(self, key: bytes) -> StoredPage | None:
        return (await self.hot.read([key])).get(key) or await self.store.get(key, self.hot.spec)
