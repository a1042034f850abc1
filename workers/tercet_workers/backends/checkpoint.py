"""Reads a Hugging Face safetensors checkpoint, for any back end.

The checkpoint must hold exactly the tensors that its config implies: one left unused would mean wrong
answers.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tercet_core.errors import UnsupportedModelError
from tercet_core.shape import ModelShape
from tercet_workers.backends.architecture import EMBEDDING, OUTPUT, expected_tensors
from tercet_workers.backends.checkpoint_layouts import is_unused, translate
from tercet_workers.backends.quantised import widen
from tercet_workers.backends.tensors import CheckpointTensor, list_tensors


class CheckpointWeight(NamedTuple):
    """A tensor of the checkpoint, with its place in the model."""

    module: str
    """As in `ExpectedTensor`, such as `q_proj`."""
    layer: int | None
    tensor: CheckpointTensor
    expert: int | None = None
    """Each routed expert has its own `gate_proj`, `up_proj` and `down_proj`, however the files hold them."""


def read_checkpoint(files: Sequence[Path], shape: ModelShape) -> list[CheckpointWeight]:
    """Check the files against the shape and list the weights. Tied embeddings appear once."""
    tensors = _index(files, shape)
    spare_output = tensors.pop(OUTPUT, None) if shape.tied_embeddings else None
    if spare_output is not None:
        tensors.setdefault(EMBEDDING, spare_output)
    weights = []
    for name, dimensions, module, layer, expert in expected_tensors(shape):
        if name not in tensors:
            raise UnsupportedModelError(f"the checkpoint lacks the tensor {name}, which config.json implies")
        weights.append(CheckpointWeight(module, layer, tensors.pop(name).checked(dimensions), expert))
    if extra := next(iter(tensors.values()), None):
        raise UnsupportedModelError(
            f"{extra.path} has the tensor {extra.name}, which a {shape.family} model "
            "with this config.json does not use"
        )
    if spare_output is not None:
        _check_tied(weights[0].tensor, spare_output)
    return weights


def _index(files: Sequence[Path], shape: ModelShape) -> dict[str, CheckpointTensor]:
    listed = (tensor for path in files for tensor in list_tensors(path))
    stored = widen(_by_name((it.name, it) for it in listed if not is_unused(it.name, shape)), shape)
    return _by_name(part for name, tensor in stored.items() for part in translate(name, tensor, shape))


def _by_name(named: Iterable[tuple[str, CheckpointTensor]]) -> dict[str, CheckpointTensor]:
    tensors: dict[str, CheckpointTensor] = {}
    for name, tensor in named:
        if (other := tensors.setdefault(name, tensor)) is not tensor:
            raise UnsupportedModelError(f"the tensor {name} is in both {other.path} and {tensor.path}")
    return tensors


def _check_tied(embedding: CheckpointTensor, output: CheckpointTensor) -> None:
    pieces = zip(embedding.bf16_rows(), output.checked(embedding.shape).bf16_rows(), strict=True)
    if not all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pieces):
        raise UnsupportedModelError(
            f"tie_word_embeddings is true in config.json, but {OUTPUT} differs from {EMBEDDING}"
        )
