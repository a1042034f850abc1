"""The controller's work queue, modelled on client-go's.

Adding a key that is waiting changes nothing. Adding one that is running gives it one more run, so the last
change is always seen.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 15.0


class WorkQueue(Generic[Key]):
    """A queue that runs different keys concurrently, each key once at a time, and retries with back-off."""

    def __init__(self, work: Callable[[Key], Awaitable[bool]]) -> None:
        """`work` returns whether it succeeded. If it raises, `run` ends."""
        self._work = work
        self._ready_keys: asyncio.Queue[Key] = asyncio.Queue()
        self._dirty: set[Key] = set()
        self._started: dict[Key, float] = {}
        self._retry_delays: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._dirty)

    def add(self, key: Key) -> None:
        if key not in self._dirty and key not in self._started:
            self._ready_keys.put_nowait(key)
        self._dirty.add(key)

    def add_after(self, key: Key, seconds: float) -> None:
        """Adds the key later. An earlier run of the key cancels the timer."""
        self._cancel_timer(key)
        self._timers[key] = asyncio.get_running_loop().call_later(seconds, self.add, key)

    def is_backing_off(self, key: Key) -> bool:
        """Whether the key's last finished run failed, so that a retry is scheduled."""
        return key in self._retry_delays

    def longest_run(self) -> float:
        """For how many seconds the oldest unfinished run has been going."""
        now = time.monotonic()
        return now - min(self._started.values(), default=now)

    async def run(self, concurrency: int) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(concurrency):
                tasks.create_task(self._work_loop())

    async def _work_loop(self) -> None:
        while True:
            key = await self._ready_keys.get()
            self._dirty.remove(key)
            self._cancel_timer(key)
            self._started[key] = time.monotonic()
            succeeded = await self._work(key)
            del self._started[key]
            if succeeded:
                self._retry_delays.pop(key, None)
            else:
                delay = self._retry_delays.get(key, _FIRST_RETRY_SECONDS)
                self._retry_delays[key] = min(2 * delay, _LAST_RETRY_SECONDS)
                self.add_after(key, delay)
            if key in self._dirty:
                self._ready_keys.put_nowait(key)
            await asyncio.sleep(0)  # A run that makes no request never yields, which would starve watches.

    def _cancel_timer(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
