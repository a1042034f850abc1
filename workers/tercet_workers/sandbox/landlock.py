"""Landlock's three system calls, as in <linux/landlock.h>. Their numbers are the same on every machine."""

import os
import struct
from collections.abc import Mapping

from tercet_workers.sandbox import libc

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE = (1 << bit for bit in range(6))
MAKE_DIR, MAKE_REG, MAKE_FIFO, MAKE_SYM, REFER, TRUNCATE = (1 << bit for bit in (7, 8, 10, 12, 13, 14))

SCOPES_FROM = 6
"""The version that keeps signals and abstract sockets within a call."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}
"""How many each version knows."""
_TCP_FROM = 4
_BOTH = 0b11


def version() -> int:
    return libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict(paths: Mapping[str, int], abi: int) -> None:
    """Takes away all that this version can, but for the rights given to each path and what is below it."""
    known = (1 << _FILE_RIGHTS[min(abi, max(_FILE_RIGHTS))]) - 1
    # An older kernel accepts the later fields if they are zero.
    handled = struct.pack("=QQQ", known, _BOTH if abi >= _TCP_FROM else 0, _BOTH if abi >= SCOPES_FROM else 0)
    rules = libc.syscall(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path, rights in paths.items():
            handle = os.open(path, os.O_PATH)
            try:
                libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights & known, handle), 0)
            finally:
                os.close(handle)
        libc.syscall(_RESTRICT_SELF, rules, 0)
    finally:
        os.close(rules)
