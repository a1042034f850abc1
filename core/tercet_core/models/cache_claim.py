"""The claim that holds a pool's model files, as the fetch Job finds it."""

import os
from pathlib import Path

from tercet_core.errors import EmptyCacheError


def require_writable_if_empty(cache: Path) -> None:
    """A new claim often belongs to root. Told so, the operator runs the Job again with `fsGroup`."""
    closed = os.access(cache, os.R_OK) and not os.access(cache, os.W_OK)
    if closed and all(entry.name == "lost+found" for entry in cache.iterdir()):
        raise EmptyCacheError(f"the cache {cache} is empty, and user {os.getuid()} may not write to it")
