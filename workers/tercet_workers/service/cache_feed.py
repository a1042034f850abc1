"""Tells each gateway which page keys the worker has gained or lost, in any tier.

Tiers report only that a key may have changed. Whether the worker has it is looked up when an update is built,
so the order of reports from different tiers and threads does not matter.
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
    """The changed keys that each session has not sent yet."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed: deque[bytes] = deque()
        self._unsent: dict[Wake, set[bytes]] = {}
        self._waking = False

    def changed(self, key: bytes) -> None:
        """Report that a key may have changed. Any thread may call this."""
        if self._unsent:
            self._changed.append(key)
            if not self._waking:
                self._waking = True
                self._loop.call_soon_threadsafe(self._loop.call_later, _DELAY_SECONDS, self._wake)

    @contextmanager
    def watch(self, wake: Wake, keys: Callable[[], Iterable[bytes]]) -> Iterator[None]:
        """Subscribe a session. `wake` is called when it has changes to take, at first all the `keys`."""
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
