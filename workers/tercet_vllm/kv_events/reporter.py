"""Follows all of a server's engines, and writes their page keys to each reader of a Unix socket.

A reader gets server-sent events: first the keys that are held, and then each change. Each has these fields:

- `engine` and `engines`: the data-parallel engine that it is about, and how many the server has.
- `added` and `removed`: short keys, joined and in base64.
- `complete`: the keys are all that the server holds.
- `hybrid`: see `CachedPages.hybrid`.
"""

import asyncio
import json
from base64 import b64encode
from collections.abc import Iterator, Sequence
from functools import partial

from tercet_vllm.kv_events.pages import CachedPages
from tercet_vllm.kv_events.subscriber import Subscriber

MAX_BLOCKS = 1 << 20
"""Of all engines together."""
MAX_BACKLOG_BYTES = 64 << 20
"""A reader that falls this far behind is dropped. It starts afresh when it comes back."""
_KEYS_IN_A_MESSAGE = 2048


class Reporter:
    """One server's pages, and the readers that are told of them."""

    def __init__(self, endpoint: str, replay: str, engines: int) -> None:
        """The endpoints are those of the first engine."""
        self._engines = [CachedPages(MAX_BLOCKS // engines) for _ in range(engines)]
        self._subscribers = [
            Subscriber(_of_engine(endpoint, rank), _of_engine(replay, rank), pages, partial(self._send, rank))
            for rank, pages in enumerate(self._engines)
        ]
        self._readers: set[asyncio.StreamWriter] = set()
        self._sent_status = self._status()

    async def run(self, path: str) -> None:
        server = await asyncio.start_unix_server(self._serve, path)
        try:
            await asyncio.gather(*(it.run() for it in self._subscribers))
        finally:
            server.close()
            for writer in self._readers:
                writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for rank, pages in enumerate(self._engines):
            writer.write(b"".join(self._messages(rank, list(pages.keys), ())))
        self._readers.add(writer)
        try:
            await reader.read()
        except ConnectionError:
            pass
        finally:
            self._readers.discard(writer)
            writer.transport.abort()

    def _send(self, rank: int) -> None:
        added, removed = self._engines[rank].take_changes()
        before, self._sent_status = self._sent_status, self._status()
        if added or removed or before != self._sent_status:
            data = b"".join(self._messages(rank, added, removed))
            for writer in self._readers:
                if writer.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
                    writer.transport.abort()
                elif not writer.is_closing():
                    writer.write(data)

    def _status(self) -> dict[str, int]:
        return {
            "engines": len(self._engines),
            "complete": all(it.complete for it in self._engines),
            "hybrid": any(it.hybrid for it in self._engines),
        }

    def _messages(self, rank: int, added: Sequence[bytes], removed: Sequence[bytes]) -> Iterator[bytes]:
        """At least one, so that the status is sent. Each is short, so that none holds up a gateway."""
        for start in range(0, max(len(added), len(removed), 1), _KEYS_IN_A_MESSAGE):
            part = slice(start, start + _KEYS_IN_A_MESSAGE)
            keys = {"added": _encode(added[part]), "removed": _encode(removed[part])}
            yield f"data: {json.dumps({'engine': rank, **self._sent_status, **keys})}\n\n".encode()


def _of_engine(endpoint: str, rank: int) -> str:
    """As vLLM derives it."""
    return f"{endpoint}_dp{rank}" if rank else endpoint


def _encode(keys: Sequence[bytes]) -> str:
    return b64encode(b"".join(keys)).decode()
