"""Tells each gateway which pages the worker has come to hold, in any tier, or holds no more.

Tiers only say that a key may have changed. Whether the worker holds it is looked up when an update is made,
so the order in which tiers and threads speak does not matter.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tercet_proto.keys import SHORT_KEY_BYTES
from tercet_proto.v1 import worker_pb2 as pb

_KEYS_PER_UPDATE = 2048
_DELAY_SECONDS = 0.02
"""Changes wait this long for an update that is going out anyway."""

Wake = Callable[[], None]


class CacheFeed:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed: deque[bytes] = deque()
        self._unsent: dict[Wake, set[bytes]] = {}
        self._waking = False

    def changed(self, key: bytes) -> None:
        """On any thread."""
        if self._unsent:
            self._changed.append(key)
            if not self._waking:
                self._waking = True
                self._loop.call_soon_threadsafe(self._loop.call_later, _DELAY_SECONDS, self._wake)

    @contextmanager
    def watch(self, wake: Wake, keys: Callable[[], Iterable[bytes]]) -> Iterator[None]:
        """`wake` is called when there is something to `take_changes`, which at first is all the `keys`."""
        unsent = self._unsent[wake] = set()
        try:
            unsent.update(keys())
            yield
        finally:
            del self._unsent[wake]

    def take_changes(self, wake: Wake, holds: Callable[[bytes], bool]) -> pb.CacheChanges | None:
        self._gather()
        if not (unsent := self._unsent[wake]):
            return None
        added, removed = bytearray(), bytearray()
        for _ in range(min(len(unsent), _KEYS_PER_UPDATE)):
            key = unsent.pop()
            (added if holds(key) else removed).extend(key[:SHORT_KEY_BYTES])
        if unsent:
            wake()
        return pb.CacheChanges(added=bytes(added), removed=bytes(removed))

    def _gather(self) -> None:
        while self._changed:
            key = self._changed.popleft()
            for unsent in self._unsent.values():
                unsent.add(key)

    def _wake(self) -> None:
        self._waking = False
        self._gather()
        for wake, unsent in self._unsent.items():
            if unsent:
                wake()
