"""Tunes glibc's allocator to keep a handoff's buffers instead of returning them to the system.

By default it returns them after every page, and the next then spends longer in page faults than on the wire.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 32 << 20


def keep_freed_buffers() -> None:
    """Call this before gRPC starts its threads, or each gets an arena that keeps as much again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
