"""The cold tier: one file for each page, named by its key. The least recently written is evicted first.

Every call blocks. One thread makes all changes, under the folder's lock; any thread may read or look a key
up. An entry is written under another name and then renamed, so a reader sees all of it or none. It is not
synced: its checksums detect what a power cut damaged.
"""

import errno
import fcntl
import os
import re
import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path

from tercet_core.errors import TercetError
from tercet_core.models.sizing import disk_bytes
from tercet_proto.kv_spec import KvSpec
from tercet_workers.kv_cache import cold_entry
from tercet_workers.kv_cache.cold_entry import ColdMissError, StoredPage
from tercet_workers.kv_cache.eviction_hints import EvictionHints
from tercet_workers.private_files import SAFE_OPEN_FLAGS, make_private
from tercet_workers.scheduling.page_pool import OnChange

_INCOMING = "incoming"
_ENTRY_NAME = re.compile("[0-9a-f]{64}")
_SCAN_SHARE = 0.05
"""The largest share of time spent on scanning for other workers' entries."""
_LEDGER = "ledger"
_RECORD = struct.Struct("<QQ")
_LOCK_SECONDS = 5.0
_LOCK_POLL_SECONDS = 0.002
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class ColdLedger:
    """The recorded size of the folder, by which several workers keep one limit. It needs the lock.

    It only saves counting the files before every write. It is raised before a file is created and lowered
    after one is removed, so a killed process leaves it too high, never too low.
    """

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


def _lock(descriptor: int) -> None:
    """A process that dies releases the lock; one that freezes causes a TimeoutError."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            raise TimeoutError(errno.ETIMEDOUT, "another worker keeps the folder locked")
        time.sleep(_LOCK_POLL_SECONDS)


class ColdStore:
    """A folder of pages with a size limit, which several workers may share."""

    def __init__(
        self, folder: Path, limit: int, hints: EvictionHints, changed: OnChange, evicted: Callable[[], None]
    ) -> None:
        """It finds no key before the first `refresh` or `write`."""
        self.limit = limit
        self.used = 0
        """The bytes in the whole folder, when last seen."""
        self._evicted = evicted
        self._folder = folder / "pages"
        self._prefix = f"{self._folder}{os.sep}"
        self._hints = hints
        self._changed = changed
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # Oldest first.
        self._stamp: int | None = None
        self._stale = False
        self._next_scan = 0.0
        try:
            make_private(self._folder)
        except OSError as error:
            if error.errno not in _DISK_FULL:  # A full disk may have room later.
                message = f"cannot keep the cold KV tier in {self._folder}: {error.strerror}"
                raise TercetError(message) from None

    def __contains__(self, key: object) -> bool:
        return key in self._sizes

    def keys(self) -> list[bytes]:
        return list(dict.keys(self._sizes))  # One call into C, which the writing thread cannot interrupt.

    def read(self, key: bytes, shape: KvSpec, layers: range) -> StoredPage:
        """Raises ColdMissError."""
        try:
            descriptor = os.open(self._prefix + key.hex(), os.O_RDONLY | SAFE_OPEN_FLAGS)
            try:
                return cold_entry.parse(partial(os.pread, descriptor), key, shape, layers)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise ColdMissError("missing" if error.errno == errno.ENOENT else "damaged") from None

    def write(self, key: bytes, page: StoredPage, time_ns: int | None = None) -> bool:
        """Return whether the entry is new, or raise OSError. `time_ns` orders it after a restart."""
        path, times = self._folder / key.hex(), (time_ns or time.time_ns(),) * 2
        with self._locked() as ledger:
            with suppress(FileNotFoundError):
                os.utime(path, ns=times, follow_symlinks=False)
                self._index(key, self._sizes.get(key) or disk_bytes(path.lstat().st_size))
                return False
            header = cold_entry.header(key, page)
            size = disk_bytes(len(header) + len(page.data))
            if ledger.used + size > self.limit and self._would_evict_needed(key):
                self._evicted()
                return False
            if size > self.limit or not self._make_room(ledger, size):
                raise OSError(errno.EDQUOT, "the cap leaves no room for a page")
            try:
                self._create(ledger, path, header, page, times)
            except OSError as error:
                if error.errno not in _DISK_FULL or not self._sizes or self._would_evict_needed(key):
                    raise
                self._evict(ledger)  # The disk is smaller than the cap, and new pages still replace old ones.
                self._create(ledger, path, header, page, times)
            self._index(key, size)
            return True

    def discard(self, key: bytes) -> None:
        with self._locked() as ledger:
            if key in self._sizes:
                self._remove(ledger, key)

    def refresh(self) -> None:
        """Find what other workers have written, and evict until the folder is within its limit."""
        with self._locked() as ledger:
            if self._stale and time.monotonic() >= self._next_scan:
                self._scan(ledger)
            self._make_room(ledger, 0)

    @contextmanager
    def _locked(self) -> Iterator[ColdLedger]:
        """Lock the folder, and notice from its ledger whether another worker has written since."""
        make_private(self._folder)  # It may have been removed.
        descriptor = os.open(self._folder / _LEDGER, os.O_RDWR | os.O_CREAT | SAFE_OPEN_FLAGS, 0o600)
        with FileIO(descriptor):
            _lock(descriptor)
            ledger = ColdLedger(descriptor)
            if self._stamp is None or not ledger.valid:
                self._scan(ledger)
            elif ledger.stamp != self._stamp:
                self._stale = True
            try:
                yield ledger
            finally:
                self._stamp, self.used = ledger.stamp, ledger.used

    def _create(
        self, ledger: ColdLedger, path: Path, header: bytes, page: StoredPage, times: tuple[int, int]
    ) -> None:
        incoming, size = self._folder / _INCOMING, disk_bytes(len(header) + len(page.data))
        incoming.unlink(missing_ok=True)
        ledger.set(ledger.used + size)
        try:
            with os.fdopen(os.open(incoming, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines((header, page.data))
            os.utime(incoming, ns=times)
            incoming.rename(path)
        except OSError:
            incoming.unlink(missing_ok=True)
            ledger.set(ledger.used - size)
            raise

    def _would_evict_needed(self, key: bytes) -> bool:
        """Whether room for this page would cost one that a sequence cannot run without."""
        hints = self._hints
        return bool(self._sizes) and not hints.needs(key) and all(map(hints.needs, self._sizes))

    def _make_room(self, ledger: ColdLedger, size: int) -> bool:
        while ledger.used + size > self.limit:
            if self._sizes:
                self._evict(ledger)
            elif self._stale:
                self._scan(ledger)
            else:
                return False
        return True

    def _evict(self, ledger: ColdLedger) -> None:
        if self._remove(ledger, self._hints.victim(self._sizes)):
            self._evicted()

    def _remove(self, ledger: ColdLedger, key: bytes) -> bool:
        size = self._sizes.pop(key)
        self._changed(key)
        try:
            (self._folder / key.hex()).unlink()
        except (FileNotFoundError, IsADirectoryError):
            if self._stale:  # Another worker has removed it, and has lowered the ledger.
                return False
        ledger.set(ledger.used - size)
        return True

    def _index(self, key: bytes, size: int) -> None:
        self._sizes[key] = size
        self._sizes.move_to_end(key)
        self._changed(key)

    def _scan(self, ledger: ColdLedger) -> None:
        """Files that are not entries count against the cap, and are left alone."""
        began = time.monotonic()
        (self._folder / _INCOMING).unlink(missing_ok=True)
        known, new, others = set(), [], 0
        with os.scandir(self._folder) as files:
            for file in files:
                key = bytes.fromhex(file.name) if _ENTRY_NAME.fullmatch(file.name) else b""
                if key in self._sizes:
                    known.add(key)
                    continue
                with suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    if key and not file.is_dir(follow_symlinks=False):
                        new.append((status.st_mtime_ns, key, disk_bytes(status.st_size)))
                    elif file.name != _LEDGER:
                        others += disk_bytes(status.st_size)
        for key in self._sizes.keys() - known:
            del self._sizes[key]
            self._changed(key)
        for _, key, size in sorted(new):
            self._index(key, size)
        self._stale = False
        self._next_scan = began + (time.monotonic() - began) / _SCAN_SHARE
        ledger.set(others + sum(self._sizes.values()), keep_stamp=ledger.valid)
