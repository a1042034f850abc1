"""What links of every kind share: noticing that a worker is lost, and logging that once."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine

from tercet_proto.transport import SILENCE_SECONDS

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
STARTING_SECONDS = 20.0
"""A worker that has just been listed may still be loading, which is no cause for complaint."""


class HeartbeatTimeout:
    """It is counted in ticks, so that a pause of this process is not blamed on the worker."""

    def __init__(self) -> None:
        self.ticks = 0
        """The reader sets it to 0 at each message."""

    async def guard(
        self,
        reading: Coroutine[None, None, str],
        wanted: Callable[[], object],
        each_tick: Callable[[], None] = lambda: None,
    ) -> str:
        """Read until the stream ends, falls silent or is no longer `wanted`. Returns the reason."""
        self.ticks = 0
        reader = asyncio.create_task(reading)
        try:
            while wanted():
                await asyncio.wait([reader], timeout=_TICK_SECONDS)
                if reader.done():
                    return reader.result()
                each_tick()
                self.ticks += 1
                if self.ticks * _TICK_SECONDS >= SILENCE_SECONDS:
                    return f"it did not answer for {SILENCE_SECONDS:g} s"
            return "it or its transport is no longer listed"
        finally:
            reader.cancel()


class ConnectionLog:
    """A line when the worker is found or lost, and one for each new reason why it cannot be reached."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._connected = False
        self._complaint = ""
        self._quiet_until = time.monotonic() + STARTING_SECONDS

    def connected(self) -> None:
        log.info("connected to %s", self._name)
        self._connected, self._quiet_until = True, 0.0

    def failed(self, reason: str, *, listed: bool, draining: bool = False) -> None:
        if self._connected:
            level = logging.WARNING if listed and not draining else logging.INFO
            log.log(level, "%s is gone: %s", self._name, reason)
        elif time.monotonic() < self._quiet_until:
            log.debug("waiting for %s: %s", self._name, reason)
            return
        elif listed and reason != self._complaint:
            log.info("waiting for %s: %s", self._name, reason)
        self._connected, self._complaint = False, reason
