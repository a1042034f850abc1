"""Downloads large files so that a broken connection or a killed process loses nothing.

A file grows as `NAME.partial`, and gets its name when it is whole. A lock on it makes other processes on the
same disk wait instead of downloading it too. Some shared file systems have no locks. There, each process
writes the same bytes at the same offsets, which costs bandwidth and damages nothing. So a bad
file is removed and never truncated: another writer would go on after a hole, and not see it.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tercet_core.errors import ModelNotFoundError
from tercet_core.settings.reports import DownloadProgress

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
PARALLEL_FILES = 8
RETRY_SECONDS = (0.2, 1.0, 4.0, 15.0)
"""The pauses between tries that gain no byte. There is no limit to tries that do."""
_LOG_SECONDS = 30

current_progress: DownloadProgress | None = None
"""This process's download, once it has gained a byte and until it ends."""


class BrokenTransferError(ModelNotFoundError):
    """A connection failed in a way that another may not."""


@dataclass(frozen=True)
class RemoteFile:
    """A file to download, whose contents never change."""

    name: str
    target: Path
    size: int
    read: Callable[[int], Iterable[bytes]]
    """Gives its bytes from an offset on."""
    sha256: str | None = None
    unpack: Callable[[BinaryIO, Path], None] | None = None
    """For an archive: fills a folder, which then becomes the target."""

    @property
    def partial(self) -> Path:
        return self.target.with_name(f"{self.target.name}.partial")

    def held_bytes(self) -> int:
        with suppress(FileNotFoundError):
            return self.size if self.target.exists() else min(self.partial.stat().st_size, self.size)
        return self.size if self.target.exists() else 0


def download_files(source: str, files: Iterable[RemoteFile], cache: Path, *, progress: bool = False) -> None:
    """Checks that the disk has room for all, before it downloads any. `progress` is for a terminal."""
    distinct = list({file.target: file for file in files}.values())
    if not (missing := [file for file in distinct if not file.target.exists()]):
        return
    needed = sum(file.size - file.held_bytes() for file in missing)
    unpacked_at_once = sorted(file.size for file in missing if file.unpack)[-PARALLEL_FILES:]
    require_room(source, cache, needed + sum(unpacked_at_once))
    if progress:
        print(f"Downloading {source} ({format_bytes(needed)}) into {cache}", file=sys.stderr)
    stop = threading.Event()
    with ThreadPoolExecutor(PARALLEL_FILES) as threads, _reporting(source, distinct, bar=progress) as report:
        tasks = [threads.submit(_download, source, file, stop) for file in missing]
        try:
            while wait(tasks, 1, FIRST_EXCEPTION).not_done and not any(
                task.done() and task.exception() for task in tasks
            ):
                report()
        finally:
            stop.set()
    for task in tasks:
        task.result()


def require_room(source: str, cache: Path, size: int) -> None:
    cache = cache.absolute()
    disk = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists()))
    if disk.total and size > disk.free:  # Some file systems report a size of 0.
        raise ModelNotFoundError(
            f"cannot store {source} in the cache {cache}: it needs {format_bytes(size)} more, and "
            f"{format_bytes(disk.free)} are free"
        )


def format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 10**10 else f"{size / 1e6:,.0f} MB"


def open_in_place(path: Path) -> BinaryIO:
    """Opens or creates a file without emptying it, since another process may be writing it too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")


def _download(source: str, file: RemoteFile, stop: threading.Event) -> None:
    if stop.is_set():
        return
    with open_in_place(file.partial) as partial:
        while not _try_lock(partial):
            if stop.wait(0.2):
                return
        try:
            if not file.target.exists():
                _complete(source, file, partial, stop)
        except OSError:
            if not file.target.exists():  # Without locks, another process may have renamed it first.
                raise
        if file.target.exists():
            file.partial.unlink(missing_ok=True)


def _try_lock(partial: BinaryIO) -> bool:
    try:
        fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _complete(source: str, file: RemoteFile, partial: BinaryIO, stop: threading.Event) -> None:
    digest = hashlib.sha256()
    if not file.sha256:
        partial.seek(0, os.SEEK_END)
    while chunk := partial.read(CHUNK_BYTES):
        digest.update(chunk)
    end = partial.tell()
    for chunk in _read_resuming(source, file, end, stop):
        partial.write(chunk[: file.size - end])
        partial.flush()
        end += len(chunk)
        if file.sha256:
            digest.update(chunk)
    if end < file.size:
        return  # It was told to stop.
    if end > file.size or file.sha256 not in (None, digest.hexdigest()):
        if file.partial.stat().st_size >= file.size:  # A shorter one is another process's next try.
            file.partial.unlink()
        raise ModelNotFoundError(f"{file.name} of {source} does not have its size and checksum; try again")
    if file.unpack:
        (folder := file.target.with_name(f"{file.target.name}.unpacking")).mkdir(exist_ok=True)
        partial.seek(0)
        file.unpack(partial, folder)
        folder.rename(file.target)
    else:
        os.fsync(partial.fileno())
        if file.partial.stat().st_size != file.size:
            raise OSError(f"another process has begun {file.name} again")
        file.partial.rename(file.target)


def _read_resuming(source: str, file: RemoteFile, offset: int, stop: threading.Event) -> Iterator[bytes]:
    pauses = iter(RETRY_SECONDS)
    while offset < file.size and not stop.is_set():
        try:
            for chunk in file.read(offset):
                yield chunk
                offset, pauses = offset + len(chunk), iter(RETRY_SECONDS)
                if stop.is_set() or offset > file.size:
                    return
            if offset < file.size:
                raise BrokenTransferError(f"{file.name} of {source} ended early; check the network")
        except BrokenTransferError as error:
            if (pause := next(pauses, None)) is None:
                raise
            log.info("resuming at byte %d: %s", offset, error)
            stop.wait(pause)


@contextmanager
def _reporting(source: str, files: Sequence[RemoteFile], *, bar: bool) -> Iterator[Callable[[], None]]:
    """Progress is read from the disk, so a process that waits for another's download reports it too."""
    from huggingface_hub.utils.tqdm import tqdm

    global current_progress
    total, at_start = sum(file.size for file in files), sum(file.held_bytes() for file in files)
    seconds = 0

    def report() -> None:
        global current_progress
        nonlocal seconds
        if (held := sum(file.held_bytes() for file in files)) > at_start:
            current_progress = DownloadProgress(source=source, done_bytes=held, total_bytes=total)
        shown.update(held - shown.n)
        if (seconds := seconds + 1) % _LOG_SECONDS == 0:
            log.info("%s: %s of %s", source, format_bytes(held), format_bytes(total))

    hidden = not (bar and sys.stderr.isatty())
    with tqdm(total=total, initial=at_start, unit="B", unit_scale=True, leave=False, disable=hidden) as shown:  # type: ignore[no-untyped-call]
        try:
            yield report
        finally:
            current_progress = None
