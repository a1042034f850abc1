"""Threads for tokenising long texts, separate so that this cannot delay reloading keys and settings."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(4, "text")


def start_first_thread() -> None:
    """Call this before another thread loads a tokenizer and exits.

    glibc gives that thread's fragmented malloc arena to the next new thread, which then tokenises slowly.
    """
    _THREADS.submit(lambda: None)


async def run_in_thread(work: Callable[[], T]) -> T:
    """Started work cannot be stopped, so a cancelled request waits for it and stays counted as admitted."""
    submitted = _THREADS.submit(work)
    result = asyncio.wrap_future(submitted)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        if not submitted.cancel():
            await asyncio.gather(result, return_exceptions=True)
        raise
