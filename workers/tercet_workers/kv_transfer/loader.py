"""Fills an admitted sequence's reserved pages, from the cheapest place first: its own tiers, then a peer.

What does not arrive is computed here. A hot page is written and recorded with no wait in between. So once the
filler is stopped, nothing more is written, and the pages can be given to another sequence at once.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

from tercet_core.runtime.tracing import RequestTrace, current_trace
from tercet_proto.frames import WirePage
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.pages import convert_page
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.kv_transfer.pull import KvPullRequest, fetch_pages, pull_pages
from tercet_workers.scheduling.sequence import Sequence

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class KvSources:
    tenant: str
    source: pb.Source | None
    prefill: pb.Peer | None = None
    trace: RequestTrace = RequestTrace()  # noqa: RUF009


class KvLoader:
    def __init__(
        self,
        sequence: Sequence,
        engine: Engine,
        peers: PeerChannels,
        sources: KvSources,
        *,
        arrived: Callable[[], None] = lambda: None,
        handed_over: Callable[[], None] = lambda: None,
        counted: bool = True,
    ) -> None:
        """`arrived` hears of each page, and `handed_over` that nothing more is wanted of prefill.

        Unless it is `counted`, what it finds is no cache hit.
        """
        self.cached_tokens = 0
        """Those that nobody computed for this sequence."""
        self.transferred: set[int] = set()
        """The numbers of the pages that prefill sent."""
        self.admissions = 0
        self._counted = counted
        self._sequence = sequence
        self._engine = engine
        self._peers = peers
        self._sources = sources
        self._arrived = arrived
        self._handed_over = handed_over
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """At each admission."""
        self.admissions += 1
        self._count(self._sequence.computed)
        if self._sequence.waiting_for_kv:
            self._task = asyncio.create_task(self._fill())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _fill(self) -> None:
        sequence, sources = self._sequence, self._sources
        current_trace.set(sources.trace)
        try:
            await (self._gather_below() if sequence.folded else self._restore())
        except Exception:
            log.exception("cannot restore pages, so they are computed again")
        order = KvPullRequest(self._engine, self._peers, sequence, sources.tenant)
        complete = sequence.computed == sequence.reusable_pages * PAGE_TOKENS
        if not complete:
            if sources.prefill and sequence.wants_handoff:
                complete = await pull_pages(order, sources.prefill, sources.source, self._take_handoff)
            elif sources.source and sequence.computed < sequence.source_pages * PAGE_TOKENS:
                await fetch_pages(order, sources.source.peer, self._take)
        handed_over = complete and sequence.wants_handoff
        self._engine.on_load_done(sequence)
        if handed_over and sources.prefill:
            self._handed_over()

    async def _restore(self) -> None:
        sequence, cache, began = self._sequence, self._engine.cache, time.monotonic()
        first = sequence.computed // PAGE_TOKENS
        keys = sequence.keys(sequence.reusable_pages)
        async with aclosing(cache.read(keys[first:])) as pages:
            async for page in pages:
                if page is None:
                    break
                number = sequence.computed // PAGE_TOKENS
                await self._take(WirePage(number, page.format, page.data, cached=True))
                cache.store.on_restored(keys[number])
        if sequence.computed > first * PAGE_TOKENS:
            cache.store.metrics.restore_seconds.observe(time.monotonic() - began)

    async def _gather_below(self) -> None:
        sequence, cache = self._sequence, self._engine.cache
        keys = sequence.keys(sequence.reusable_pages)
        cache.store.hints.protect(sequence, keys, needed=True)
        if sequence.lost_page >= 0:
            await cache.store.wait_for_disk()
        for key in keys:
            if not await cache.ensure_offloaded(key):
                break
            self._engine.on_page_loaded(sequence)
            self._count(PAGE_TOKENS)

    async def _take_handoff(self, page: WirePage) -> None:
        await self._write(page)
        self.transferred.add(page.number)
        # After a preemption, prefill has cached what it computed for this very sequence.
        if page.cached and self.admissions == 1:
            self.cached_tokens += PAGE_TOKENS

    async def _take(self, page: WirePage) -> None:
        await self._write(page)
        self._count(PAGE_TOKENS)

    async def _write(self, page: WirePage) -> None:
        sequence, backend, cache = self._sequence, self._engine.model.backend, self._engine.cache
        data = convert_page(page.data, page.format, backend.kv_format, cache.shape)
        if sequence.folded:
            (key,) = sequence.keys(page.number + 1, page.number)
            await cache.store.put(key, StoredPage(backend.kv_format, cache.shape.layers, bytes(data)))
        else:
            backend.import_page(sequence.pages[page.number], data)
        self._engine.on_page_loaded(sequence)
        self._arrived()

    def _count(self, tokens: int) -> None:
        if self._counted and self.admissions == 1:
            self.cached_tokens += tokens
            self._engine.metrics.cached_tokens.inc(tokens)
