"""The tensors of safetensors files.

Tensors are read in pieces and not mapped, so loading holds no second copy of the weights, and a file that
shrinks meanwhile is an error and not a crash.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tercet_core.errors import UnsupportedModelError

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F8_E4M3": "u1", "U8": "u1"}
_FLOATS = ("BF16", "F16", "F32")
_PIECE_VALUES = 1 << 17  # Small enough to stay in cache between reading and packing.


@dataclass(frozen=True)
class CheckpointTensor:
    """Where one tensor is in a safetensors file."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def stored(self) -> NDArray[Any]:
        """The numbers as the file has them. Those of a format that numpy lacks come as their bits."""
        return self._read(0, self.shape[0])

    def floats(self) -> NDArray[np.float32]:
        values = self.stored()
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)

    def bf16_rows(self) -> Iterator[tuple[int, NDArray[np.uint16]]]:
        """Pieces of a matrix as the bits of bf16 numbers, each with the index of its first row."""
        rows, columns = self.shape
        step = max(1, _PIECE_VALUES // columns)
        for first in range(0, rows, step):
            values = self._read(first, min(step, rows - first))
            yield first, values if self.dtype == "BF16" else _round_to_bf16(values)

    def checked(self, dimensions: tuple[int, ...], dtypes: tuple[str, ...] = _FLOATS) -> Self:
        where = f"the tensor {self.name} in {self.path}"
        if self.dtype not in dtypes:
            raise UnsupportedModelError(f"{where} has dtype {self.dtype}; use {', '.join(dtypes)}")
        if self.shape != dimensions:
            raise UnsupportedModelError(
                f"{where} has shape {list(self.shape)}, but config.json implies {list(dimensions)}"
            )
        return self

    def part(self, index: int, shape: tuple[int, ...]) -> "CheckpointTensor":
        """One of the equal parts of this shape that lie one after another in the tensor."""
        part_bytes = math.prod(shape) * np.dtype(_STORED_AS[self.dtype]).itemsize
        return replace(self, offset=self.offset + index * part_bytes, shape=shape)

    def computed(self, shape: tuple[int, ...], compute: Callable[[], NDArray[Any]]) -> "CheckpointTensor":
        """A tensor that is computed from this one when it is read. Errors name this one."""
        return _ComputedTensor(self.name, self.path, self.offset, "F32", shape, compute)

    def _read(self, first: int, rows: int) -> NDArray[Any]:
        values = np.empty((rows, *self.shape[1:]), _STORED_AS[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first * math.prod(self.shape[1:]) * values.itemsize)
                complete = file.readinto(values.data) == values.nbytes
        except OSError as error:
            raise UnsupportedModelError(f"cannot read {self.path}: {error.strerror}") from None
        if not complete:
            raise UnsupportedModelError(f"{self.path} is truncated: it ends within {self.name}")
        return values


@dataclass(frozen=True)
class _ComputedTensor(CheckpointTensor):
    """A tensor that a file holds in another order or format. It is read whole."""

    compute: Callable[[], NDArray[Any]]

    def floats(self) -> NDArray[np.float32]:
        return np.ascontiguousarray(self.compute(), np.float32)

    def bf16_rows(self) -> Iterator[tuple[int, NDArray[np.uint16]]]:
        values, step = self.floats(), max(1, _PIECE_VALUES // self.shape[1])
        for first in range(0, len(values), step):
            yield first, _round_to_bf16(values[first : first + step])


def list_tensors(path: Path) -> list[CheckpointTensor]:
    """The library checks the header against the file, but gives no offsets, and no bf16 without PyTorch."""
    try:
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise UnsupportedModelError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise UnsupportedModelError(f"{path} is damaged or truncated; fetch it again ({error})") from None
    header.pop("__metadata__", None)
    return [
        CheckpointTensor(name, path, 8 + length + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))
        for name, it in header.items()
    ]


def _round_to_bf16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """To the nearest, ties to even."""
    floats = values.astype(np.float32, copy=False)
    bits = floats.view(np.uint32)
    rounded: NDArray[np.uint16] = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded
