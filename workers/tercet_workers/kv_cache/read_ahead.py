"""Keeps a few reads in flight, so that the next ones run while the last result is being used."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from itertools import islice
from typing import Any, TypeVar

DEPTH = 4

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


async def read_ahead(
    read: Callable[[_Item], Coroutine[Any, Any, _Result]], items: Iterable[_Item]
) -> AsyncGenerator[_Result, None]:
    """Yield the results in order. Close the generator to cancel the reads still in flight."""
    tasks = (asyncio.create_task(read(item)) for item in items)
    started = deque(islice(tasks, DEPTH))
    try:
        while started:
            await asyncio.sleep(0)  # Lets other tasks run even if every result is ready.
            result = await started.popleft()
            started.extend(islice(tasks, 1))
            yield result
    finally:
        for task in started:
            task.cancel()
