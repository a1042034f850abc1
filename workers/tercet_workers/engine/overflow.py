"""The I/O of KV overflow: a sequence longer than the hot tier reads each layer's KV just before it runs.

`scheduling/overflow.py` describes the layout of its pages, and decides when it runs.
"""

from asyncio import to_thread
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from functools import partial
from itertools import product

from tercet_proto.encodings import convert, convert_page
from tercet_proto.frames import WirePage
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampled
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_cache.read_ahead import read_ahead
from tercet_workers.kv_cache.tiered_cache import TieredCache
from tercet_workers.scheduling.sequence import Sequence

_MAX_RETRIES = 3

RunLayers = Callable[[list[Row], range, Callable[[], None]], Awaitable[list[list[Sampled]]]]
"""On the compute thread: calls the third argument, which loads KV, then runs those layers of the rows."""


class LostPageError(Exception):
    """The lower tiers have lost a page of an overflowing sequence, which must compute it again."""

    def __init__(self, number: int) -> None:
        super().__init__(f"page {number} is in no tier")
        self.number = number


class OverflowRunner:
    """Keeps an overflowing sequence's full pages in the lower tiers, and runs its steps layer by layer."""

    def __init__(self, cache: TieredCache, run_layers: RunLayers) -> None:
        self._cache = cache
        self._hot, self._store = cache.hot, cache.store
        self._run_layers = run_layers

    async def admit(self, sequence: Sequence, on_page: Callable[[], None]) -> None:
        """Offload the cached pages of a newly admitted sequence, and call `on_page` for each in order."""
        keys = sequence.keys(sequence.reusable_pages)
        self._store.hints.protect(sequence, keys, needed=True)
        if sequence.lost_page >= 0:
            await self._store.wait_for_disk()
        for key in keys:
            if not await self._cache.ensure_offloaded(key):
                break
            on_page()

    async def store_page(self, sequence: Sequence, page: WirePage) -> None:
        """Put a page from a peer straight into the lower tiers."""
        hot, (key,) = self._hot, sequence.keys(page.number + 1, page.number)
        data = await to_thread(lambda: bytes(convert_page(page.data, page.format, hot.format, hot.spec)))
        await self._store.put(key, StoredPage(hot.format, hot.spec, data))

    async def run_step(self, sequence: Sequence, row: Row) -> list[Sampled]:
        """Run a row and offload the pages that it fills, or raise LostPageError.

        No page may be allocated until this returns, since the step goes on if the sequence is removed.
        """
        layers, keys = self._hot.spec.layers, sequence.keys(row.end // PAGE_TOKENS)
        firsts, samples = range(0, row.folded, layers), list[Sampled]()
        read = partial(self._read_layer, keys[: row.folded])
        async with aclosing(read_ahead(read, product(range(layers), firsts))) as reads:
            for layer in range(layers):
                batch: dict[int, list[StoredPage]] = {}
                for first in firsts:
                    if len(batch) == self._hot.batch_pages:
                        await self._hot.load([*batch], self._joined(batch.values(), layer))
                        batch = {}
                    if isinstance(parts := await anext(reads), LostPageError):
                        raise parts
                    batch[row.pages[first]] = parts
                # The compute thread loads the last batch. Another switch of threads costs decode a tenth.
                load = partial(self._hot.load_unpinned, [*batch], self._joined(batch.values(), layer))
                [samples] = await self._run_layers([row], range(layer, layer + 1), load)
        if row.folded < len(keys) and sequence.overflows:
            self._store.hints.protect(sequence, keys, needed=True)
            filled = await self._hot.save([*row.pages[row.folded : len(keys)]], list)
            for key, page in zip(keys[row.folded :], filled, strict=True):
                await self._store.put(key, page)
        if row.end > sequence.furthest:
            sequence.overflow_retries = 0
        return samples

    def may_retry(self, sequence: Sequence, lost: LostPageError) -> bool:
        """Count the loss. Returns False once the lower tiers keep the sequence from getting any further."""
        sequence.overflow_retries += lost.number <= sequence.lost_page
        sequence.lost_page = max(sequence.lost_page, lost.number)
        return sequence.overflow_retries < _MAX_RETRIES

    async def _read_layer(
        self, keys: list[bytes], place: tuple[int, int]
    ) -> list[StoredPage] | LostPageError:
        """One layer of the pages from `first` on. It is read ahead, so it returns its error."""
        spec, (layer, first) = self._hot.spec, place
        parts = await self._store.get_layer(keys[first : first + spec.layers], spec, layer)
        return LostPageError(first + parts.index(None)) if None in parts else [*filter(None, parts)]

    def _joined(self, batch: Iterable[list[StoredPage]], layer: int) -> Iterator[StoredPage]:
        """Each list's layers as one page. It is lazy, so that the thread that imports a page joins it too."""
        hot = self._hot
        for parts in batch:
            data = b"".join(
                convert(it.layer(layer) if it.spec.layers > 1 else it.data, it.format, hot.format)
                for it in parts
            )
            yield StoredPage(hot.format, hot.spec, data.ljust(hot.page_bytes, b"\0"))
