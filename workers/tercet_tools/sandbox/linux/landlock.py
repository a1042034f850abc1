"""Landlock's three system calls, as in <linux/landlock.h>. Their numbers are the same on every machine."""

import errno
import os
import struct
from collections.abc import Mapping
from pathlib import Path

from tercet_tools.sandbox.linux import libc
from tercet_tools.sandbox.types import SandboxError

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE = (1 << bit for bit in range(6))
MAKE_DIR, MAKE_REG, MAKE_FIFO, MAKE_SYM, REFER, TRUNCATE = (1 << bit for bit in (7, 8, 10, 12, 13, 14))
MAKE_SOCK, RESOLVE_UNIX = 1 << 9, 1 << 16
CHANGE_FOLDER = READ_DIR | REMOVE_DIR | REMOVE_FILE | REFER | MAKE_DIR | MAKE_REG | MAKE_SYM | MAKE_FIFO

SCOPES_FROM = 6
"""The version that keeps signals and abstract sockets within a call."""
TRUNCATE_FROM = 3
UNIX_SOCKETS_FROM = 9
"""The version that judges connections to a Unix socket by its path."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_FILE_RIGHTS = {1: 13, 2: 14, TRUNCATE_FROM: 15, 5: 16, UNIX_SOCKETS_FROM: 17}
"""The number of file rights, for each version that added one."""
_TCP_FROM = 4
_BOTH = 0b11
_NO_LANDLOCK = {
    errno.ENOSYS: "the kernel has no Landlock: it is older than 5.13, or lacks it as gVisor may",
    errno.EOPNOTSUPP: "Landlock is turned off: add it to the kernel's lsm= boot parameter",
    errno.EPERM: "the container's seccomp profile refuses Landlock",
}


def version() -> int:
    return libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)


def checked_abi() -> int:
    """The kernel's version of Landlock. Raises `SandboxError` if this machine cannot confine a process."""
    if (machine := os.uname().machine) not in ("x86_64", "aarch64"):
        raise SandboxError(f"the sandbox runs on x86_64 and aarch64, and this is {machine}")
    try:
        abi = version()
    except OSError as error:
        raise SandboxError(_NO_LANDLOCK.get(error.errno or 0, f"Landlock fails: {error}")) from error
    if Path("/proc/self").resolve().name != str(os.getpid()):
        raise SandboxError("/proc does not show this process, so what it starts cannot be measured")
    return abi


def restrict(paths: Mapping[str, int], abi: int, *, network: bool = False) -> None:
    """Removes all access that this version controls, except the given rights to each path and below it."""
    known = (1 << max(count for version, count in _FILE_RIGHTS.items() if version <= abi)) - 1
    tcp = _BOTH if abi >= _TCP_FROM and not network else 0
    # An older kernel accepts the later fields if they are zero.
    handled = struct.pack("=QQQ", known, tcp, _BOTH if abi >= SCOPES_FROM else 0)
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
