"""Changes a file's mode or times for a confined command. Landlock does not cover these, but npm needs them.

The supervisor makes the change itself, through its own descriptor, after checking where the file is. So the
command gains nothing by altering the path while it waits.
"""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from tercet_tools.sandbox.linux import libc, seccomp

CALLS = "chmod fchmod fchmodat fchmodat2 utimensat"

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_BYTES, _TIMES_BYTES = 4096, 32


def change(notification: seccomp.SeccompNotification, writable: Sequence[Path]) -> int:
    """Makes the change if its file is in a writable place. Returns the error number, or 0."""
    call, (first, second, third, fourth, *_) = notification.name(CALLS), notification.arguments
    folder, address, value, flags = notification.int_argument(0), second, third, fourth
    if call == "chmod":
        folder, address, value, flags = _AT_FDCWD, first, second, 0
    elif call == "fchmod":
        address, value, flags = 0, second, 0
    elif call == "fchmodat":
        flags = 0
    try:
        handle = _open(notification.task, folder, address, flags)
        try:
            file = Path(f"/proc/self/fd/{handle}")
            if not any(file.readlink().is_relative_to(place) for place in writable):
                return errno.EPERM
            if call == "utimensat":
                times = _read(notification.task, value, _TIMES_BYTES).ljust(_TIMES_BYTES) if value else None
                libc.syscall(notification.call, _AT_FDCWD, bytes(file), times, 0)
            else:
                file.chmod(value & 0o1777)
        finally:
            os.close(handle)
    except (OSError, OverflowError) as error:
        return getattr(error, "errno", None) or errno.EFAULT
    return 0


def _open(task: int, folder: int, address: int, flags: int) -> int:
    """The file that the task means by a folder's descriptor and the address of a path."""
    own = f"/proc/{task}"
    start = f"{own}/cwd" if folder == _AT_FDCWD else f"{own}/fd/{folder}"
    name = os.fsdecode(_read(task, address, _PATH_BYTES).partition(b"\0")[0]) if address else ""
    if not name:
        return os.open(start, os.O_PATH)
    if name.startswith("/proc/self/"):  # The C library changes a mode this way, to avoid following a link.
        name = own + name.removeprefix("/proc/self")
    return os.open(Path(start, name), os.O_PATH | (os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else 0))


def _read(task: int, address: int, length: int) -> bytes:
    with Path(f"/proc/{task}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), length, address)
