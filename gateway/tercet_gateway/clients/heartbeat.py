"""Detects a worker whose gRPC stream has fallen silent."""

import asyncio
from collections.abc import Callable, Coroutine

from tercet_proto.transport import SILENCE_SECONDS

_TICK_SECONDS = 0.5


class HeartbeatTimeout:
    """A timeout between messages. It counts ticks, so a pause of this process is not blamed on the worker."""

    def __init__(self) -> None:
        self.ticks = 0
        """The reader sets it to 0 at each message."""

    async def supervise(
        self,
        reading: Coroutine[None, None, str],
        wanted: Callable[[], object],
        on_tick: Callable[[], None] = lambda: None,
    ) -> str:
        """Read until the stream ends, falls silent or is no longer `wanted`. Returns the reason."""
        self.ticks = 0
        reader = asyncio.create_task(reading)
        try:
            while wanted():
                await asyncio.wait([reader], timeout=_TICK_SECONDS)
                if reader.done():
                    return reader.result()
                on_tick()
                self.ticks += 1
                if self.ticks * _TICK_SECONDS >= SILENCE_SECONDS:
                    return f"it did not answer for {SILENCE_SECONDS:g} s"
            return "it or its transport is no longer listed"
        finally:
            reader.cancel()
