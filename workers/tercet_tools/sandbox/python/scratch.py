"""Creates, lists and removes a call's folder, whatever the code has done in it.

All access is by descriptor and follows no link, so the code cannot redirect it outside the folder.
"""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_DEPTH = 64
_NAME = re.compile("tercet-call-[0-9a-f]{32}")
_MOVED = (FileNotFoundError, NotADirectoryError)


class FolderTooDeepError(Exception):
    """Folders are nested more than `MAX_DEPTH` deep."""


def new_name() -> str:
    return f"tercet-call-{os.urandom(16).hex()}"


@contextmanager
def fresh(folder: Path) -> Iterator[int]:
    """Creates the folder and yields its descriptor, whose lock tells `sweep` that it is in use."""
    while True:
        folder.mkdir(0o700)
        with suppress(FileNotFoundError):
            held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(held, fcntl.LOCK_EX)
            if folder.exists():  # Otherwise a sweep removed it before the lock was taken.
                break
            os.close(held)
    try:
        yield held
    finally:
        remove(folder)
        os.close(held)


def sweep(parent: Path) -> None:
    """Removes this user's leftover folders, from when a worker and its supervisors were killed together."""
    for folder in parent.glob("tercet-call-*"):
        with suppress(OSError):
            if _NAME.fullmatch(folder.name) and folder.lstat().st_uid == os.geteuid():
                with _opened(str(folder)) as held:
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(folder)


def contents(folder: int, depth: int = 0) -> Iterator[os.stat_result]:
    """Everything below a folder, which may be changing. Raises `FolderTooDeepError`."""
    if depth > MAX_DEPTH:
        raise FolderTooDeepError
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(*_MOVED):
                yield (found := entry.stat(follow_symlinks=False))
                if stat.S_ISDIR(found.st_mode):
                    with _opened(entry.name, folder) as inner:
                        yield from contents(inner, depth + 1)


def remove(folder: Path) -> None:
    """Retries, since processes that were just killed may still finish a system call in the folder."""
    for tries_left in reversed(range(10)):
        try:
            return folder.rmdir()
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or not tries_left:
                raise
        try:
            with _opened(str(folder)) as top:
                _empty(top)
        except OSError:
            time.sleep(0.05)
    return None


def _empty(top: int) -> None:
    """Moves inner folders to the top, so that no depth needs recursion, long paths or many descriptors."""
    waiting = _clear(top, top)
    while waiting:
        name = waiting.pop()
        with _opened(name, top) as folder:
            waiting += _clear(folder, top)
        os.rmdir(name, dir_fd=top)


def _clear(folder: int, top: int) -> list[str]:
    """Deletes a folder's files and moves its subfolders to `top`. Returns their new names."""
    moved = []
    for name in os.listdir(folder):
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            with _opened(name, folder):  # Moving a folder takes the right to write to it.
                moved.append(new_name())
                os.rename(name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
    return moved


@contextmanager
def _opened(name: str, parent: int | None = None) -> Iterator[int]:
    """Opens a folder, restoring any of the owner's permissions that the code removed."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        if os.fstat(handle).st_mode & stat.S_IRWXU != stat.S_IRWXU:
            Path(f"/proc/self/fd/{handle}").chmod(stat.S_IRWXU)
        folder = os.open(".", os.O_RDONLY, dir_fd=handle)
    finally:
        os.close(handle)
    try:
        yield folder
    finally:
        os.close(folder)
