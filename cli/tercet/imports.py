"""Speeds up a process's start, which is mostly imports, by pausing the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Afterwards freezes all objects, so that later collections skip them and do not pause streams."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
