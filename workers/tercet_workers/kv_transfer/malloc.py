"""Keeps the C library from returning a handoff's buffers to the system after every page.

By default glibc does, and the next page then spends longer in page faults than on the wire.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 32 << 20


def keep_freed_buffers() -> None:
    """Call it before gRPC starts its threads. Each would get a heap, and keep as much again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
