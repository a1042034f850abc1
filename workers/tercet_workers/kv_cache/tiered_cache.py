"""One model's pages in every tier: reads them from wherever they are, and moves them down ahead of need.

All of it runs on the event loop, a page at a time, so streams go on meanwhile.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from itertools import takewhile

from tercet_proto.kv_spec import KvSpec
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.kv_cache.read_ahead import read_ahead
from tercet_workers.models.loading import LoadedModel
from tercet_workers.scheduling.admission import SequenceAdmission


class TieredCache:
    def __init__(
        self, model: LoadedModel, admission: SequenceAdmission, lock: threading.Lock, store: OffloadStore
    ) -> None:
        """`lock` is held by whoever changes `admission`."""
        self.store = store
        self.shape = KvSpec.of(model.info)
        self._backend = model.backend
        self._admission = admission
        self._pool = admission.pool
        self._lock = lock
        self._short = asyncio.Event()

    def __contains__(self, key: object) -> bool:
        return key in self._pool or key in self.store

    def hot_keys(self) -> list[bytes]:
        """Most recently used first."""
        with self._lock:
            return self._pool.keys()

    def hot_pages(self) -> Iterator[tuple[bytes, StoredPage]]:
        return ((key, page) for key in self.hot_keys() if (page := self._read_hot(key)))

    def read(self, keys: Sequence[bytes]) -> AsyncGenerator[StoredPage | None, None]:
        """The pages of the leading keys that are here. None: that one has turned out to be lost."""
        return read_ahead(self._read, takewhile(self.__contains__, keys))

    def export(self, page: int) -> StoredPage:
        return StoredPage(self._backend.kv_format, self.shape.layers, self._backend.export_page(page))

    async def ensure_offloaded(self, key: bytes) -> bool:
        """Whether a lower tier has the page, now."""
        if key not in self.store and (page := self._read_hot(key)):
            await self.store.put(key, page)
            await asyncio.sleep(0)
        return key in self.store

    def retain(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            self._pool.retain(keys)

    def end_retention(self, keys: Sequence[bytes], *, first: bool) -> None:
        with self._lock:
            self._pool.end_retention(keys, first=first)

    def request_offload(self) -> None:
        """Start moving pages down, if too few are ready to be given out."""
        if self._pool.ready < min(self._pool.available, self._admission.wanted_ready):
            self._short.set()

    async def run_offloading(self, moved: Callable[[], None]) -> None:
        """Runs until cancelled. Only the event loop admits, so nothing takes a page during its copy."""
        while True:
            await self._short.wait()
            with self._lock:
                oldest = self._pool.ready < self._admission.wanted_ready and self._pool.oldest_unsaved()
            if not oldest:
                self._short.clear()
                continue
            number, key = oldest
            page = self.store.in_memory(key) or self.export(number)
            with self._lock:
                self._pool.saved(number)
            moved()
            await self.store.put(key, page)
            await asyncio.sleep(0)

    async def _read(self, key: bytes) -> StoredPage | None:
        return self._read_hot(key) or await self.store.get(key, self.shape)

    def _read_hot(self, key: bytes) -> StoredPage | None:
        with self._lock:
            found = self._pool.find([key])
            return self.export(found[0]) if found else None
