"""Reads a Hugging Face safetensors checkpoint, for any back end.

The checkpoint must hold exactly the tensors that its config implies: one left unused would mean wrong
answers. Tensors are read in pieces and not mapped, so loading holds no second copy of the weights, and a
file that shrinks meanwhile is an error and not a crash.
"""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tercet_core.errors import UnsupportedModelError
from tercet_core.shape import ModelShape
from tercet_workers.backends.architecture import EMBEDDING, OUTPUT, expected_tensors

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_PIECE_VALUES = 1 << 17  # Small enough to stay in cache between reading and packing.
_RECOMPUTED = ".rotary_emb.inv_freq"  # Older checkpoints hold it; transformers ignores it too.


class CheckpointTensor(NamedTuple):
    """Where one tensor is in a safetensors file."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def floats(self) -> NDArray[np.float32]:
        values = self._read(0, self.shape[0])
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


class CheckpointWeight(NamedTuple):
    """A tensor of the checkpoint, with its place in the model."""

    module: str
    """The last part of the name before `.weight` or `.bias`, such as `q_proj`."""
    layer: int | None
    tensor: CheckpointTensor


def read_checkpoint(files: Sequence[Path], shape: ModelShape) -> list[CheckpointWeight]:
    """Check the files against the shape and list the weights. Tied embeddings appear once."""
    tensors = _index(files)
    spare_output = tensors.pop(OUTPUT, None) if shape.tied_embeddings else None
    if spare_output is not None:
        tensors.setdefault(EMBEDDING, spare_output)
    weights = []
    for name, layer, dimensions in expected_tensors(shape):
        if name not in tensors:
            raise UnsupportedModelError(f"the checkpoint lacks the tensor {name}, which config.json implies")
        weights.append(CheckpointWeight(name.split(".")[-2], layer, _checked(tensors.pop(name), dimensions)))
    if extra := [tensor for name, tensor in tensors.items() if not name.endswith(_RECOMPUTED)]:
        raise UnsupportedModelError(
            f"{extra[0].path} has the tensor {extra[0].name}, which a {shape.family} model "
            "with this config.json does not use"
        )
    if spare_output is not None:
        _check_tied(weights[0].tensor, spare_output)
    return weights


def _index(files: Sequence[Path]) -> dict[str, CheckpointTensor]:
    tensors: dict[str, CheckpointTensor] = {}
    for path in files:
        for tensor in _list_tensors(path):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise UnsupportedModelError(f"the tensor {tensor.name} is in both {other.path} and {path}")
    return tensors


def _list_tensors(path: Path) -> list[CheckpointTensor]:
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


def _checked(tensor: CheckpointTensor, dimensions: tuple[int, ...]) -> CheckpointTensor:
    where = f"the tensor {tensor.name} in {tensor.path}"
    if tensor.dtype not in _STORED_AS:
        raise UnsupportedModelError(f"{where} has dtype {tensor.dtype}; use {', '.join(_STORED_AS)}")
    if tensor.shape != dimensions:
        raise UnsupportedModelError(
            f"{where} has shape {list(tensor.shape)}, but config.json implies {list(dimensions)}"
        )
    return tensor


def _check_tied(embedding: CheckpointTensor, output: CheckpointTensor) -> None:
    pieces = zip(embedding.bf16_rows(), _checked(output, embedding.shape).bf16_rows(), strict=True)
    if not all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pieces):
        raise UnsupportedModelError(
            f"tie_word_embeddings is true in config.json, but {OUTPUT} differs from {EMBEDDING}"
        )


def _round_to_bf16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """To the nearest, ties to even."""
    floats = values.astype(np.float32, copy=False)
    bits = floats.view(np.uint32)
    rounded: NDArray[np.uint16] = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded
