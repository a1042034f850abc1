"""How much of the machine's memory and CPU this process may use, within its cgroup."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from tercet_core.errors import NotEnoughMemoryError


def require_memory(needed_bytes: int) -> None:
    available = available_memory()
    if needed_bytes > available:
        raise NotEnoughMemoryError(
            f"not enough memory: weights and KV cache need {needed_bytes / 2**20:,.0f} MiB and "
            f"{available / 2**20:,.0f} MiB is available; lower kvCache.hot.size, kvCache.warm.size or "
            "maxContext, set a lower weightMemory for several models, or add memory"
        )


def available_memory(root: Path = Path("/")) -> int:
    """Free memory, or the cgroup's limit if that is less."""
    limits = [
        int(words[0])
        for folder in _cgroups(root, "memory")
        for words in (_words(folder / "memory.max"), _words(folder / "memory.limit_in_bytes"))
        if words and words[0].isdigit()
    ]
    return min([psutil.virtual_memory().available, *limits])


def release_freed_memory() -> None:
    """glibc keeps freed memory for small allocations, so weights and KV could not reuse it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def available_cpus(root: Path = Path("/")) -> int:
    """Whole CPUs within the affinity mask and the cgroup's quota. More threads would only be throttled."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                cpus = min(cpus, int(quota) // int(period))
    return max(cpus, 1)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their parents, in version 1 or 2. Empty outside Linux."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
