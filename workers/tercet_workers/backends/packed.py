"""Files of weights in a back end's own layout, mapped when they are needed.

A file is a cache: the bytes, then a CRC-32 of its key and those. It is checked when it is opened, and again
if it changes. Workers may share a folder. Each keeps its files open under a shared lock, which shows the
others which ones are in use, and a file is only ever replaced whole.
"""

import ctypes
import errno
import fcntl
import logging
import mmap
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from tercet_core.runtime.metrics.worker import Fault
from tercet_workers.private_files import SAFE_OPEN_FLAGS, make_private

log = logging.getLogger(__name__)

_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")
_CHECKSUM_BYTES = 4
_MADV_POPULATE_READ = 22


class PackedFile:
    """One model's cached file of packed weights."""

    def __init__(self, folder: Path, key: bytes, size: int, report: Callable[[Fault], None]) -> None:
        """`key` is a SHA-256 of all that decides the `size` bytes."""
        self.checksum = b""
        """The checksum of what was last mapped."""
        self._path = folder / key.hex()
        self._key = key
        self._size = size
        self._report = report
        self._file: FileIO | None = None
        self._stamp = (0, 0)

    @property
    def changed(self) -> bool:
        """The open file has been written to or cut short, so a mapping of it must not be read."""
        return self._file is not None and _stamp_of(self._file) != self._stamp

    def checksum_of(self, data: mmap.mmap) -> bytes:
        return crc32(data, crc32(self._key)).to_bytes(_CHECKSUM_BYTES, "little")

    def map(self) -> mmap.mmap | None:
        """Map the file read-only, with all of it in memory. Returns None if there is no intact file."""
        try:
            if self._file and not self.changed:
                return _map(self._file, self._size)
            return self._open()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            log.warning("%s is of no use, so the weights are packed again: %s", self._path, error)
            self._report("damaged")
            self.close()
            with suppress(OSError):
                self._path.unlink()
            return None

    def write(self, data: mmap.mmap, checksum: bytes) -> bool:
        """Return whether the file exists now. One that another worker wrote meanwhile is kept and shared."""
        partial = self._path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            make_private(self._path.parent)
            if not self._path.exists():
                self._write(partial, data, checksum)
        except OSError as error:
            log.warning("cannot write %s, so each load packs the weights again: %s", self._path, error)
            self._report("disk")
            return False
        finally:
            with suppress(OSError):
                partial.unlink()
        return True

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _open(self) -> mmap.mmap:
        self.close()
        self._file = file = _open_locked(self._path, "r")
        self._stamp, status = _stamp_of(file), os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            raise ValueError("it belongs to another user")
        if status.st_size != self._size + _CHECKSUM_BYTES:
            raise ValueError(f"it has {status.st_size:,} bytes, not {self._size + _CHECKSUM_BYTES:,}")
        data = _map(file, self._size)
        self.checksum = self.checksum_of(data)
        if self.checksum != os.pread(file.fileno(), _CHECKSUM_BYTES, self._size):
            raise ValueError("it fails its checksum")
        return data

    def _write(self, partial: Path, data: mmap.mmap, checksum: bytes) -> None:
        if shutil.disk_usage(partial.parent).free < self._size + _CHECKSUM_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with _open_locked(partial, "x") as file:
            for rest in (memoryview(data), memoryview(checksum)):
                while rest:
                    rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
            os.utime(partial, (time.time() - 2,) * 2)  # Times are coarse, and any later write must show.
            if not self._path.exists():
                partial.replace(self._path)


def sweep(folder: Path) -> None:
    """Remove the files that no running worker has open, finished or not."""
    with suppress(OSError):
        for path in folder.iterdir():
            if _NAME.fullmatch(path.name):
                with suppress(OSError), FileIO(path, "r+", opener=_open_privately) as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def blank(size: int) -> mmap.mmap:
    """Anonymous memory to pack weights into."""
    return _in_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def _map(file: FileIO, size: int) -> mmap.mmap:
    data = _in_huge_pages(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ))
    values = np.frombuffer(data, np.uint8)
    data.madvise(mmap.MADV_SEQUENTIAL)
    if not _populate(values.ctypes.data, size):
        values[:: mmap.PAGESIZE].sum()
    data.madvise(mmap.MADV_NORMAL)  # Or its pages would be the first that the system takes back.
    return data


def _populate(address: int, size: int) -> bool:
    """False before Linux 5.14. Python's own `madvise` would keep the GIL, and so stall every stream."""
    if sys.platform != "linux":
        return False
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    failed = madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_READ)
    if failed and (number := ctypes.get_errno()) != errno.EINVAL:
        raise OSError(number, os.strerror(number))
    return not failed


def _in_huge_pages(data: mmap.mmap) -> mmap.mmap:
    with suppress(AttributeError, OSError):
        data.madvise(mmap.MADV_HUGEPAGE)
    return data


def _open_locked(path: Path, mode: str) -> FileIO:
    file = FileIO(path, mode, opener=_open_privately)
    with suppress(OSError):  # Without the lock `sweep` may remove it, but it stays usable while open.
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return file


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | SAFE_OPEN_FLAGS, 0o600)


def _stamp_of(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
