"""The sending end of Prefill and Fetch: converts pages to the agreed format, and frames them for a peer."""

import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import takewhile

from tercet_proto.encodings import convert_page
from tercet_proto.frames import WirePage, serialise_page
from tercet_proto.kv_spec import PageFormat
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_cache.tiered_cache import TieredCache
from tercet_workers.kv_transfer.bulk import WriteFrame
from tercet_workers.kv_transfer.bulk_stream import SLICE_PAGES, SLICE_SECONDS, BulkSender


@dataclass
class PageSender:
    """Sends the pages of `keys` in order. Hot pages go from the copy thread straight to a bulk connection."""

    cache: TieredCache
    write: WriteFrame
    page_format: PageFormat
    keys: list[bytes]
    next_page: int
    on_send: Callable[[WirePage], WirePage] = lambda page: page
    """Returns the page to send, and may count it. For a hot page, it runs on the copy thread."""

    async def send_held(self, pages: list[int]) -> None:
        """Send at least one of the next pages, which the caller's sequence holds at `pages`."""
        with self.cache.hot.transfer():
            await self._flush(await self.cache.hot.save(pages[: self._most_pages()], self._send))

    async def send_cached(self) -> None:
        """Send the remaining pages, until one is in no tier."""
        hot = self.cache.hot
        while (rest := self.keys[self.next_page :]) and rest[0] in self.cache:
            if rest[0] in hot:
                with hot.transfer():
                    await self._flush(await hot.save_by_key(rest[: self._most_pages()], self._send))
                continue
            lower = [rest[0], *takewhile(lambda key: key not in hot, rest[1:])]
            end = self.next_page + len(lower)
            async with aclosing(self.cache.read(lower)) as pages:
                async for page in pages:
                    await self._flush(self._send([page], seconds=0))
            if self.next_page < end:
                return

    def _most_pages(self) -> int:
        return SLICE_PAGES if isinstance(self.write, BulkSender) else self.cache.hot.batch_share()

    def _send(self, pages: Iterable[StoredPage], seconds: float = SLICE_SECONDS) -> list[bytes]:
        """Send for one time slice. Returns the frames for gRPC, which only the event loop can send."""
        deadline, for_grpc = time.monotonic() + seconds, list[bytes]()
        for stored in pages:
            data = convert_page(stored.data, stored.format, self.page_format, self.cache.hot.spec)
            page = self.on_send(WirePage(self.next_page, self.page_format, data, cached=True))
            frames = serialise_page(page, self.keys[page.number])
            self.next_page += 1
            if not isinstance(self.write, BulkSender):
                for_grpc += frames
            elif not self.write.send_now(frames, deadline):
                break
        return for_grpc

    async def _flush(self, for_grpc: list[bytes]) -> None:
        for frame in for_grpc:
            await self.write(frame)
        if isinstance(self.write, BulkSender):
            await self.write.flush()
