"""Raises the process's limit on open files."""

import resource
from contextlib import suppress

_MOST_FILES = 1 << 17


def raise_open_file_limit() -> None:
    """Each stream is a socket, and a shell's usual limit is 1,024 or fewer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    while wanted > soft >= 0:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        wanted //= 2
