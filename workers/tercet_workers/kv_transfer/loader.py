"""Loads an admitted sequence's KV from the cheapest place first: this worker's tiers, then a peer.

The engine computes whatever could not be loaded, so a failure here costs only time.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing

from tercet_core.runtime.tracing import current_trace
from tercet_proto.frames import WirePage
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.kv_transfer.pull import KvPullRequest, fetch_pages, pull_pages
from tercet_workers.kv_transfer.writer import PageWriter

log = logging.getLogger(__name__)


class KvLoader:
    """Loads one sequence's KV, again after each preemption, and counts where its pages came from."""

    def __init__(
        self, pull: KvPullRequest, *, on_received: Callable[[], None] = lambda: None, counts_hits: bool = True
    ) -> None:
        """`on_received` is called once the sequence needs nothing more from the prefill worker."""
        self.cached_tokens = 0
        """How many tokens no worker had to compute for this sequence."""
        self.transferred: set[int] = set()
        """The numbers of the pages that prefill sent."""
        self.admissions = 0
        self.progress = asyncio.Event()
        """Set for each loaded page."""
        self._counts_hits = counts_hits
        self._pull, self._engine, self._sequence = pull, pull.engine, pull.sequence
        self._on_received = on_received
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Call this at each admission."""
        self.admissions += 1
        self._count_hit(self._sequence.computed)
        if self._sequence.waiting_for_kv:
            self._task = asyncio.create_task(self._load())

    def stop(self) -> None:
        """Call this when the sequence loses its pages. No copy starts and no page is recorded afterwards."""
        if self._task:
            self._task.cancel()

    async def _load(self) -> None:
        engine, sequence, pull = self._engine, self._sequence, self._pull
        current_trace.set(pull.trace)
        try:
            await (engine.overflow.admit(sequence, self._on_hit) if sequence.overflows else self._restore())
        except Exception:
            log.exception("cannot restore pages, so they are computed again")
        complete = sequence.computed == sequence.reusable_pages * PAGE_TOKENS
        if not complete:
            if pull.prefill and sequence.wants_handoff:
                complete = await pull_pages(pull, pull.prefill, self._on_transferred)
            elif pull.source and sequence.computed < sequence.source_pages * PAGE_TOKENS:
                await fetch_pages(pull, pull.source.peer, lambda _: self._on_hit())
        handoff_done = complete and sequence.wants_handoff
        engine.on_load_done(sequence)
        if handoff_done and pull.prefill:
            self._on_received()

    async def _restore(self) -> None:
        sequence, cache, began = self._sequence, self._engine.cache, time.monotonic()
        first = number = sequence.computed // PAGE_TOKENS
        keys = sequence.keys(sequence.reusable_pages)

        def on_restored(page: WirePage) -> None:
            self._on_hit()
            cache.store.on_restored(keys[page.number])

        async with (
            PageWriter(self._engine, sequence, on_restored) as writer,
            aclosing(cache.read(keys[first:])) as pages,
        ):
            async for page in pages:
                await writer.write(WirePage(number, page.format, page.data, cached=True))
                number += 1
        if number > first:
            cache.store.metrics.restore_seconds.observe(time.monotonic() - began)

    def _on_transferred(self, page: WirePage) -> None:
        self._engine.on_page_loaded(self._sequence)
        self._engine.metrics.handoff_bytes.inc(self._engine.cache.hot.spec.page_bytes(page.format))
        self.transferred.add(page.number)
        # After a preemption, prefill has cached what it computed for this very sequence.
        if page.cached and self.admissions == 1:
            self.cached_tokens += PAGE_TOKENS
        self.progress.set()

    def _on_hit(self) -> None:
        self._engine.on_page_loaded(self._sequence)
        self._count_hit(PAGE_TOKENS)
        self.progress.set()

    def _count_hit(self, tokens: int) -> None:
        if self._counts_hits and self.admissions == 1:
            self.cached_tokens += tokens
            self._engine.metrics.cached_tokens.inc(tokens)
