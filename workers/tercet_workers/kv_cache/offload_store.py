"""The warm and cold tiers as one store. Pages that the warm tier has no room for spill to the cold tier.

It runs on the event loop and uses threads for the disk. If the disk fails, fills or hangs, pages are dropped
and counted, but no request that fits in the hot tier fails.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from tercet_core.models.sizing import cold_entry_bytes
from tercet_core.runtime.metrics.worker import CacheMetrics
from tercet_core.settings.process import WorkerSettings
from tercet_proto.kv_spec import KvSpec
from tercet_workers.kv_cache.cold_entry import ColdMissError, StoredPage
from tercet_workers.kv_cache.cold_store import ColdStore
from tercet_workers.kv_cache.eviction_hints import EvictionHints
from tercet_workers.kv_cache.read_ahead import DEPTH
from tercet_workers.scheduling.page_pool import OnChange

log = logging.getLogger(__name__)

DISK_SECONDS = 2.0
"""The time limit of a disk call. After a timeout, no other call is made until that one has returned."""
_WAIT_FOR_DISK_SECONDS = 60.0
_REFRESH_SECONDS = 1.0
_WARNING_INTERVAL_SECONDS = 60.0

_Result = TypeVar("_Result")


class _DiskExecutor:
    """Runs disk calls in threads, with a time limit."""

    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self.timed_out: asyncio.Future[Any] | None = None

    async def run(self, call: Callable[[], _Result]) -> _Result:
        if self.timed_out is None or self.timed_out.done():
            future = asyncio.get_running_loop().run_in_executor(self.threads, call)
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([future], timeout=DISK_SECONDS)
            if future.done():
                return future.result()
            self.timed_out = future
        raise TimeoutError(f"the disk has not answered for {DISK_SECONDS:g} s")


class OffloadStore:
    """The pages that a worker's models have offloaded from their hot tiers."""

    def __init__(self, settings: WorkerSettings, metrics: CacheMetrics, changed: OnChange) -> None:
        self.hints = EvictionHints()
        self.metrics = metrics
        self.changed = changed
        self._warm: OrderedDict[bytes, StoredPage] = OrderedDict()  # Oldest first.
        self._warm_limit = settings.warm_bytes
        self._warm_used = 0
        self._writing: dict[bytes, StoredPage] = {}  # Being written to the cold tier.
        self._cold = None
        self._reads, self._writes = _DiskExecutor("cold-reads", DEPTH), _DiskExecutor("cold-writes", 1)
        self._next_warning = 0.0
        metrics.watch("warm", self._warm_limit, lambda: self._warm_used)
        if settings.cold_bytes and settings.cold_dir:
            cold = self._cold = ColdStore(
                settings.cold_dir, settings.cold_bytes, self.hints, changed, metrics.dropped["full"].inc
            )
            metrics.watch("cold", cold.limit, lambda: cold.used)

    @property
    def exists(self) -> bool:
        return bool(self._warm_limit or self._cold)

    def __contains__(self, key: object) -> bool:
        return key in self._warm or key in self._writing or (self._cold is not None and key in self._cold)

    def keys(self) -> list[bytes]:
        return [*self._warm, *self._writing, *(self._cold.keys() if self._cold else ())]

    async def put(self, key: bytes, page: StoredPage) -> None:
        """The page can be found at once. This returns when the tiers are within their limits again."""
        if key not in self._warm:
            self._warm[key] = page
            self._warm_used += len(page.data)
            self.changed(key)
            if self._warm_limit:
                self.metrics.written["warm"].inc()
        self._warm.move_to_end(key)
        while self._warm_used > self._warm_limit:
            await self._spill(self.hints.victim(self._warm))

    def in_memory(self, key: bytes) -> StoredPage | None:
        return self._warm.get(key) or self._writing.get(key)

    async def get(self, key: bytes, shape: KvSpec) -> StoredPage | None:
        if page := self.in_memory(key):
            self.metrics.read["warm"].inc()
        elif page := (await self._read_cold([key], shape, range(shape.layers))).get(key):
            self.metrics.read["cold"].inc()
        return page

    async def get_layer(self, keys: Sequence[bytes], shape: KvSpec, layer: int) -> list[StoredPage | None]:
        """Reads only that layer from the disk. Pages in memory come whole, to spare the event loop."""
        pages = [*map(self.in_memory, keys)]
        if missing := [key for key, page in zip(keys, pages, strict=True) if not page]:
            parts = await self._read_cold(missing, shape, range(layer, layer + 1))
            pages = [page or parts.get(key) for key, page in zip(keys, pages, strict=True)]
        return pages

    def on_restored(self, key: bytes) -> None:
        """Drop the warm copy of a page that is hot again. A cold copy stays, which saves a later write."""
        if not self.hints.needs(key) and (page := self._warm.pop(key, None)):
            self._warm_used -= len(page.data)
            self.changed(key)

    async def refresh(self) -> None:
        if self._cold:
            await self._modify_cold(self._cold.refresh)

    async def wait_for_disk(self, seconds: float = _WAIT_FOR_DISK_SECONDS) -> None:
        """Wait up to `seconds` for the disk calls that timed out to return."""
        calls = (self._reads.timed_out, self._writes.timed_out)
        if running := [call for call in calls if call and not call.done()]:
            await asyncio.wait(running, timeout=seconds)

    async def run_refreshing(self) -> None:
        """Look for other workers' cold pages, until cancelled."""
        while self._cold:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self.refresh()

    async def flush(self, hot: Iterable[tuple[bytes, StoredPage]], seconds: float) -> None:
        """Write the `hot` pages and then the warm ones, newest first, as far as time and the cap allow."""
        if not (cold := self._cold):
            return
        room, stamp, deadline = cold.limit, time.time_ns(), time.monotonic() + seconds
        done: set[bytes] = set()
        for key, page in chain(hot, reversed([*self._warm.items()])):
            if key in done:
                continue
            room -= cold_entry_bytes(len(page.data), page.spec.layers)
            await self.wait_for_disk(deadline - time.monotonic())
            if room < 0 or time.monotonic() > deadline:
                break
            done.add(key)
            await self._write(cold, key, page, stamp - 1000 * len(done))
        log.info("flushed %d pages to the cold tier", sum(key in cold for key in done))

    def close(self) -> None:
        for executor in (self._reads, self._writes):
            executor.threads.shutdown(wait=False, cancel_futures=True)

    async def _read_cold(self, keys: list[bytes], shape: KvSpec, layers: range) -> dict[bytes, StoredPage]:
        """Return the entries that are intact. Count and remove the others."""
        cold, parts, misses = self._cold, dict[bytes, StoredPage](), dict[bytes, ColdMissError]()
        if cold is None or not (keys := [key for key in keys if key in cold]):
            return {}

        def read() -> None:
            for key in keys:
                try:
                    parts[key] = cold.read(key, shape, layers)
                except ColdMissError as miss:
                    misses[key] = miss

        try:
            await self._reads.run(read)
        except TimeoutError:
            self.metrics.misses["slow"].inc()
            return {}
        for key, miss in misses.items():
            self.metrics.misses[miss.cause].inc()
            await self._modify_cold(partial(cold.discard, key))
        return parts

    async def _spill(self, key: bytes) -> None:
        page = self._writing[key] = self._warm[key]
        del self._warm[key]
        self._warm_used -= len(page.data)
        try:
            if self._cold:
                await self._write(self._cold, key, page)
            else:
                self.metrics.dropped["full"].inc()
        finally:
            self._writing.pop(key, None)
            self.changed(key)

    async def _write(self, cold: ColdStore, key: bytes, page: StoredPage, time_ns: int | None = None) -> None:
        new = await self._modify_cold(partial(cold.write, key, page, time_ns))
        if new is None:
            self.metrics.dropped["disk"].inc()
        elif new:
            self.metrics.written["cold"].inc()

    async def _modify_cold(self, call: Callable[[], _Result]) -> _Result | None:
        try:
            return await self._writes.run(call)
        except OSError as error:
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _WARNING_INTERVAL_SECONDS
                log.warning("cannot write to the cold tier, so pages are dropped: %s", error)
            return None
