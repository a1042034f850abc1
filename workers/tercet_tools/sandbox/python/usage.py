"""Measures a call's output, memory and disk. It has no cgroup, so this reads /proc and its folder."""

import codecs
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tercet_tools.sandbox.python import scratch
from tercet_tools.sandbox.types import LimitName, SandboxLimits

_MIN_FILE_BYTES = 4096
_BUFFERS = {stat.S_IFIFO: 64 << 10, stat.S_IFSOCK: 256 << 10}
"""What the kernel may hold for a pipe or a socket, with its default settings."""
_GONE = (FileNotFoundError, ProcessLookupError)

_File = tuple[int, int]
"""Device and inode."""
STDOUT, STDERR = 0, 1


class OutputBuffer:
    """Standard output and standard error, up to one limit for both."""

    def __init__(self, maximum: int) -> None:
        self._room = maximum
        self._kept = (bytearray(), bytearray())
        self.overflowed = False

    def add(self, stream: int, data: bytes) -> None:
        self._kept[stream].extend(data[: self._room])
        self.overflowed |= len(data) > self._room
        self._room = max(0, self._room - len(data))

    def text(self, stream: int) -> str:
        """A character that the limit cut in two is left out."""
        return codecs.utf_8_decode(self._kept[stream], "replace", not self.overflowed)[0]

    def ends_in_memory_error(self) -> bool:
        """Whether the code died of a MemoryError, as it does when one allocation is over the limit."""
        last_line = self._kept[STDERR].rstrip().rpartition(b"\n")[2]
        return last_line.partition(b":")[0].endswith(b"MemoryError")


class UsageMeter:
    """Compares one call's memory and disk use with its limits."""

    def __init__(self, limits: SandboxLimits, path: Path, folder: int) -> None:
        self._limits, self._folder = limits, folder
        self._path = os.fsencode(path)
        self.unmeasured: set[tuple[str, int]] = set()
        """The files and processes that the last measurement could not measure."""

    def exceeded(self, tasks: Iterable[int], vfork_children: frozenset[int]) -> LimitName | None:
        processes = _processes(tasks)
        held: dict[_File, os.stat_result] = {}
        unmeasured: set[tuple[str, int]] = set()
        for task in processes:
            try:
                unmeasured |= {("file", inode) for inode in self._mapped_and_deleted(task)}
                held |= {(file.st_dev, file.st_ino): file for file in _open_files(task)}
            except _GONE:
                continue
            except PermissionError:
                if _processes([task]):  # Otherwise it is only exiting.
                    unmeasured.add(("process", task))

        room = self._limits.memory_bytes
        room -= sum(_BUFFERS.get(stat.S_IFMT(file.st_mode), 0) for file in held.values())
        if _over({task: sizes for task, sizes in processes.items() if task not in vfork_children}, room):
            return "memory"

        deleted = [file for file in held.values() if file.st_nlink == 0]
        unmeasured -= {("file", file.st_ino) for file in deleted}
        # What cannot be measured could be any size. Seen only once, it was probably being closed.
        hidden, self.unmeasured = unmeasured & self.unmeasured, unmeasured
        return "disk" if hidden or self.disk_is_full(deleted) else None

    def disk_is_full(self, deleted: Iterable[os.stat_result] = ()) -> bool:
        sizes = {file.st_ino: _size(file) for file in deleted}
        room = self._limits.disk_bytes - sum(sizes.values())
        try:
            for file in scratch.contents(self._folder):
                room -= _MIN_FILE_BYTES if file.st_ino in sizes else _size(file)
                sizes[file.st_ino] = 0
                if room < 0:
                    break
        except scratch.FolderTooDeepError:
            return True
        return room < 0

    def _mapped_and_deleted(self, task: int) -> set[int]:
        lines = _read(task, "maps").split(b"\n")
        return {int(line.split()[4]) for line in lines if line.endswith(b" (deleted)") and self._path in line}


def _over(processes: dict[int, dict[bytes, int]], room: int) -> bool:
    """Whether the processes use more than `room` bytes.

    RSS is quick to read but counts shared pages repeatedly, so PSS confirms an excess.
    """
    room -= sum(sizes[b"VmPTE"] for sizes in processes.values())
    if sum(it[b"RssAnon"] + it[b"RssShmem"] + it[b"VmSwap"] for it in processes.values()) <= room:
        return False
    for task in processes:
        with suppress(*_GONE, PermissionError):
            shares = _numbers(_read(task, "smaps_rollup"))
            room -= sum(shares.get(name, 0) for name in (b"Pss_Anon", b"Pss_Shmem", b"SwapPss"))
    return room < 0


def _processes(tasks: Iterable[int]) -> dict[int, dict[bytes, int]]:
    """One running thread of each process, with its status. The main thread may have ended before the rest."""
    found = {}
    for task in tasks:
        with suppress(*_GONE):
            if b"RssAnon" in (status := _numbers(_read(task, "status"))):
                found[status[b"Tgid"]] = task, status
    return dict(found.values())


def _open_files(task: int) -> Iterator[os.stat_result]:
    with os.scandir(f"/proc/{task}/fd") as entries:
        for entry in entries:
            with suppress(*_GONE):
                yield entry.stat()


def _numbers(text: bytes) -> dict[bytes, int]:
    """From lines like `RssAnon: 12 kB`. Sizes are given in bytes."""
    rows = (line.split() for line in text.split(b"\n"))
    return {
        row[0].rstrip(b":"): int(row[1]) * (1024 if row[-1] == b"kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdigit()
    }


def _read(task: int, name: str) -> bytes:
    return Path(f"/proc/{task}/{name}").read_bytes()


def _size(file: os.stat_result) -> int:
    return max(file.st_blocks * 512, _MIN_FILE_BYTES)
