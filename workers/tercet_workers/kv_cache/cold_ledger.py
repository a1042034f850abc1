"""The lock on the cold tier's folder, and the ledger with which several workers keep one size limit.

The ledger only saves counting the files before every write. It is raised before a file is created and lowered
after one is removed, so a killed process leaves it too high, never too low.
"""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tercet_core.errors import TercetError
from tercet_workers.private_files import SAFE_OPEN_FLAGS, make_private

LEDGER = "ledger"

_RECORD = struct.Struct("<QQ")
_LOCK_SECONDS = 5.0
_LOCK_POLL_SECONDS = 0.002


class ColdLedger:
    """The recorded size of the folder. Use it only while the folder's lock is held."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        record = os.pread(descriptor, _RECORD.size + 1, 0)
        self.valid = len(record) == _RECORD.size
        self.used, self.stamp = _RECORD.unpack(record) if self.valid else (0, 0)
        """The stamp changes with every write, so a worker can tell that another has written."""

    def set(self, used: int, *, keep_stamp: bool = False) -> None:
        self.used = max(0, used)
        if not keep_stamp:
            self.stamp = int.from_bytes(os.urandom(8))
        os.pwrite(self._descriptor, _RECORD.pack(self.used, self.stamp), 0)
        if not self.valid:
            os.ftruncate(self._descriptor, _RECORD.size)
            self.valid = True


def prepare(folder: Path) -> None:
    """Create the folder. A full disk is not an error, since it may have room later."""
    try:
        make_private(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise TercetError(f"cannot keep the cold KV tier in {folder}: {error.strerror}") from None


@contextmanager
def locked(folder: Path) -> Iterator[ColdLedger]:
    """Lock the folder. A process that dies releases the lock; one that freezes causes a TimeoutError."""
    make_private(folder)  # It may have been removed.
    descriptor = os.open(folder / LEDGER, os.O_RDWR | os.O_CREAT | SAFE_OPEN_FLAGS, 0o600)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another worker keeps the folder locked")
            time.sleep(_LOCK_POLL_SECONDS)
        yield ColdLedger(descriptor)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
