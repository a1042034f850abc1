"""Writes the pages that arrive for a sequence into its reserved hot pages, in batches.

The copy thread writes one batch while the next arrives. A page counts as loaded only after its copy has
ended, and only in the task that reads the pages. So once that task is cancelled, nothing more is recorded.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Self

from tercet_proto.frames import WirePage
from tercet_workers.engine.engine import Engine
from tercet_workers.scheduling.sequence import Sequence

OnPage = Callable[[WirePage], None]
"""Called for each loaded page, whose `data` may be gone."""


class PageWriter:
    """Loads consecutive pages. As a context manager, it finishes them on exit, unless it was cancelled."""

    def __init__(self, engine: Engine, sequence: Sequence, on_loaded: OnPage) -> None:
        self._engine = engine
        self._sequence = sequence
        self._on_loaded = on_loaded
        self._transfer = ExitStack()
        self._batch: list[WirePage] = []
        self._copying: tuple[list[WirePage], asyncio.Future[None]] | None = None

    async def __aenter__(self) -> Self:
        self._transfer.enter_context(self._engine.cache.hot.transfer())
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._transfer.close()
        if error_type is None or issubclass(error_type, Exception):
            await self._start_copy()
            await self._finish_copy()

    async def write(self, page: WirePage) -> None:
        if self._sequence.overflows:
            await self._engine.overflow.store_page(self._sequence, page)
            self._on_loaded(page)
            return
        self._batch.append(page)
        if len(self._batch) >= self._engine.cache.hot.batch_share():
            await self._start_copy()

    async def write_from(self, numbers: range, pages: Iterator[WirePage]) -> None:
        """Write the first of the pages `numbers`: as many as `pages` yields on the copy thread."""
        await self._start_copy()
        await self._finish_copy()
        written: list[WirePage] = []

        def noted() -> Iterator[WirePage]:
            for page in pages:
                written.append(page._replace(data=b""))  # So that the next page reuses the buffer.
                yield page

        targets = [self._sequence.pages[number] for number in numbers]
        self._copying = written, self._engine.cache.hot.load(targets, noted())
        await self._finish_copy()

    async def _start_copy(self) -> None:
        await self._finish_copy()
        if batch := self._batch:
            targets = [self._sequence.pages[page.number] for page in batch]
            self._batch, self._copying = [], (batch, self._engine.cache.hot.load(targets, batch))

    async def _finish_copy(self) -> None:
        """A copy that failed raises again each time, so no later page is recorded in its place."""
        if self._copying:
            batch, copy = self._copying
            await asyncio.shield(copy)  # After a timeout here, the exit still waits for this copy.
            self._copying = None
            for page in batch:
                self._on_loaded(page)
