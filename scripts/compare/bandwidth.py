"""How fast these cores can read memory. The best way differs between CPUs, so several are tried."""

import ctypes
import mmap
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from compare.run import MissingPeerError, RowError

PIECE = 3 << 20
"""As in bandwidth.c, which reads whole pieces."""


class ReadPattern(NamedTuple):
    """A way to read memory: the number of parallel streams, and the prefetch distance."""

    streams: int
    ahead: int
    """How many bytes ahead each stream is prefetched."""

    def __str__(self) -> str:
        prefetch = f"prefetching {self.ahead} bytes ahead" if self.ahead else "no prefetching"
        return f"{self.streams} read streams a thread, {prefetch}"


PATTERNS = [ReadPattern(*it) for it in product((1, 2, 3, 4, 6, 8), (0, 512, 2048))]


class BandwidthProbe:
    """Measures memory bandwidth with vector loads from huge pages, on one thread for each of `cpus`."""

    def __init__(self, cpus: Sequence[int], size: int) -> None:
        self._read_all = _compile().read_all
        self._read_all.restype = ctypes.c_uint64
        self._cpus = (ctypes.c_int * len(cpus))(*cpus)
        memory = mmap.mmap(-1, size // PIECE * PIECE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # Then the weights have no huge pages either.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._words = np.frombuffer(memory, np.uint64)
        for number, piece in enumerate(self._words.reshape(-1, PIECE // 8)):
            # No two pages are alike, so no hypervisor can back them with one.
            piece[:] = np.arange(number * len(piece), (number + 1) * len(piece), dtype=np.uint64)
        self._sum = len(self._words) * (len(self._words) - 1) // 2 % 2**64

    def rate(self, pattern: ReadPattern) -> float:
        """Bytes per second over one pass."""
        data, size = ctypes.c_void_p(self._words.ctypes.data), ctypes.c_size_t(self._words.nbytes)
        ahead = ctypes.c_size_t(pattern.ahead)
        began = time.perf_counter()
        total = self._read_all(data, size, pattern.streams, ahead, self._cpus, len(self._cpus))
        seconds = time.perf_counter() - began
        if total != self._sum:
            raise RowError(f"the bandwidth probe did not read its whole buffer with {pattern}")
        return self._words.nbytes / seconds

    def best_patterns(self, count: int, passes: int) -> list[ReadPattern]:
        rates = np.array([[self.rate(pattern) for pattern in PATTERNS] for _ in range(passes)])
        return [PATTERNS[index] for index in np.argsort(-rates.max(axis=0))[:count]]


def _compile() -> ctypes.CDLL:
    compiler, source = os.environ.get("CC", "cc").split(), Path(__file__).with_suffix(".c")
    with TemporaryDirectory() as folder:
        library = Path(folder) / "bandwidth.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-pthread"]
        try:
            subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        except FileNotFoundError:
            raise MissingPeerError(
                f"there is no {compiler[0]}; install a C compiler, or name one with CC="
            ) from None
        return ctypes.CDLL(str(library))
