"""Folders that only this user may access, for the cold tier and for packed weights."""

import errno
import os
import stat
from pathlib import Path

SAFE_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
"""With these flags, opening follows no link and does not block on a pipe."""


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, f"it belongs to another user ({status.st_uid})")
    if stat.S_IMODE(status.st_mode) & 0o777 != 0o700:
        folder.chmod(0o700)
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EROFS, "it is read-only")
