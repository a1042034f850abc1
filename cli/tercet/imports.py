"""Most of a process's start is imports, and the collector would walk what they make again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """What exists at the end is left out of later collections too, which would pause every stream."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
