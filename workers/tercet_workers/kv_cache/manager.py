"""The owner of one model's hot KV pages: their pool, its lock, and every copy into or out of the back end.

Three threads work on the pages. The event loop and the compute thread run the scheduler, which allocates and
frees them in `pool` while holding `lock`. The copy thread calls the back end's `import_page` and
`export_page`, one page at a time, and never touches the pool. A page is pinned from before its copy is queued
until the copy has ended. So its sequence may be cancelled or preempted at any moment: the page goes to no
other sequence while the copy still reads or writes it. A KV overflow step also imports on the compute thread.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tercet_proto.encodings import convert_page
from tercet_proto.frames import WirePage
from tercet_proto.kv_spec import KvSpec
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.models.loading import LoadedModel
from tercet_workers.scheduling.page_pool import PagePool

_BATCH_BYTES = 3 << 20
_MAX_BATCH_PAGES = 16
"""A batch is large enough to hide the switch between threads, and small enough to stay in the CPU's cache."""
_STUCK_SECONDS = 30.0

_Result = TypeVar("_Result")
_Consumer = Callable[[Iterator[StoredPage]], _Result]


class KVCacheManager:
    """One model's hot tier. Call its methods on the event loop, except `load_unpinned`."""

    def __init__(self, model: LoadedModel, store: OffloadStore, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called when a page can be allocated again, after an offload or a copy."""
        self.pool = PagePool(model.pages, offloads=store.exists, changed=store.changed)
        self.lock = threading.RLock()
        """Hold it to change `pool`, or the scheduler that uses it. Never hold it across an await."""
        self.spec = KvSpec.of(model.info)
        self.format = model.backend.kv_format
        self.page_bytes = self.spec.page_bytes(self.format)
        self.batch_pages = max(1, min(_MAX_BATCH_PAGES, _BATCH_BYTES // self.page_bytes))
        """How many pages to pass to one `load` or `save`."""
        self._backend = model.backend
        self._on_ready = on_ready
        self._copy_thread = ThreadPoolExecutor(1, thread_name_prefix="kv-copy")
        self._copies: dict[asyncio.Future[Any], list[int]] = {}
        self._copy_deadline = math.inf
        self._transfers = 0

    def __contains__(self, key: object) -> bool:
        return key in self.pool

    @property
    def stuck(self) -> bool:
        """True while the back end hangs in a copy."""
        return time.monotonic() > self._copy_deadline

    def is_copying(self) -> bool:
        return bool(self._copies)

    def keys(self) -> list[bytes]:
        """Every hot key, most recently used first. Any of them may be evicted afterwards."""
        with self.lock:
            return self.pool.keys()

    @contextmanager
    def transfer(self) -> Iterator[None]:
        """Count a restore, handoff or fetch towards `batch_share`."""
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1

    def batch_share(self) -> int:
        """The size of a transfer's next batch: its part of the one batch in the memory plan, or one page."""
        return max(1, self.batch_pages // max(1, self._transfers))

    def load(self, targets: list[int], pages: Iterable[WirePage | StoredPage]) -> asyncio.Future[None]:
        """Start `load_unpinned` on the copy thread. `targets` stay pinned, and `pages` may be fewer.

        The caller's sequence must hold them alone, and must not run on them before the future is done.
        """
        return self._copy_pinned(targets, partial(self.load_unpinned, targets, pages))

    def load_unpinned(self, targets: list[int], pages: Iterable[WirePage | StoredPage]) -> None:
        """Import pages on the calling thread. The caller must keep them from being allocated."""
        for target, page in zip(targets, pages, strict=False):
            self._backend.import_page(target, convert_page(page.data, page.format, self.format, self.spec))

    def save(self, pages: list[int], consume: _Consumer[_Result]) -> asyncio.Future[_Result]:
        """Pin full pages that the caller holds, while `consume` reads some or all on the copy thread."""
        return self._copy_pinned(pages, lambda: consume(map(self._export, pages)))

    async def read(self, keys: Iterable[bytes]) -> dict[bytes, StoredPage]:
        """Copies of the pages that are hot when this starts. The caller needs to hold none of them."""
        with self.lock:
            if not (found := [key for key in keys if key in self.pool]):
                return {}
            copy = self.save_by_key(found, list)
        return dict(zip(found, await copy, strict=True))

    def save_by_key(self, keys: Sequence[bytes], consume: _Consumer[_Result]) -> asyncio.Future[_Result]:
        """Like `save`, for the leading keys that are hot."""
        with self.lock:  # Until they are pinned, the compute thread could evict them.
            return self.save(self.pool.find(keys), consume)

    def read_all(self) -> Iterator[tuple[bytes, StoredPage]]:
        """Copies of the pages of `keys`. It blocks the event loop, so it is only for a worker that stops."""
        for key in self.keys():
            with self.lock:
                found = self.pool.find([key])
                pages = [*self._copy_thread.map(self._export, found)]
            yield from ((key, page) for page in pages)

    def retain(self, keys: Sequence[bytes]) -> None:
        """Evict these pages last. This holds none of them."""
        with self.lock:
            self.pool.retain(keys)

    def end_retention(self, keys: Sequence[bytes], *, offload_first: bool) -> None:
        with self.lock:
            self.pool.end_retention(keys, offload_first=offload_first)

    def next_to_offload(self, wanted_ready: int) -> list[bytes]:
        """The next batch of keys to offload, so that `wanted_ready` pages can be allocated."""
        with self.lock:
            return self.pool.next_to_offload(min(max(0, wanted_ready - self.pool.ready), self.batch_pages))

    def mark_offloaded(self, key: bytes) -> bool:
        """If this returns True, the page may be evicted, so the caller must store its copy at once."""
        with self.lock:
            marked = self.pool.mark_offloaded(key)
        self._on_ready()
        return marked

    def _copy_pinned(self, pages: list[int], copy: Callable[[], _Result]) -> asyncio.Future[_Result]:
        """A thread cannot be interrupted, so cancelling the future neither stops the copy nor unpins."""
        with self.lock:
            self.pool.pin(pages)
        running = asyncio.get_running_loop().run_in_executor(self._copy_thread, self._run_copy, copy)
        self._copies[running] = pages
        running.add_done_callback(self._unpin)
        return asyncio.shield(running)

    def _unpin(self, copy: asyncio.Future[Any]) -> None:
        pages = self._copies.pop(copy)
        with self.lock:
            self.pool.unpin(pages)
            ready = self.pool.ready_among(pages)
        if ready:
            self._on_ready()

    def _run_copy(self, copy: Callable[[], _Result]) -> _Result:
        self._copy_deadline = time.monotonic() + _STUCK_SECONDS
        try:
            return copy()
        finally:
            self._copy_deadline = math.inf

    def _export(self, page: int) -> StoredPage:
        return StoredPage(self.format, self.spec, self._backend.export_page(page))
