"""Translates each family's tensors into those that `expected_tensors` lists.

Checkpoints on the hub name experts in four ways, and transformers 5 can also save them as it holds them: all
of a layer's in one tensor.
"""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tercet_core.models.architectures import ARCHITECTURES
from tercet_core.shape import Experts, ModelShape
from tercet_workers.backends.tensors import CheckpointTensor

_RENAMED = {
    ".block_sparse_moe.": ".mlp.",
    ".mlp.router.layer.": ".mlp.gate.",
    ".mlp.router.": ".mlp.gate.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)(_bias)?")
_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")
_RECOMPUTED = ".rotary_emb.inv_freq"  # Older checkpoints hold it; transformers ignores it too.


def is_unused(name: str, shape: ModelShape) -> bool:
    """Whether a tensor has no effect on the model's output, so that a checkpoint may hold it."""
    predicts = (layer := _LAYER.match(name)) and 0 <= int(layer[1]) - shape.layers < shape.prediction_layers
    return bool(predicts) or name.endswith(_RECOMPUTED)


def translate(
    name: str, tensor: CheckpointTensor, shape: ModelShape
) -> Iterator[tuple[str, CheckpointTensor]]:
    """The tensor, or each expert's parts of it, under the names that `expected_tensors` gives."""
    if (experts := shape.experts) is None:
        yield name, tensor
        return
    for theirs, ours in _RENAMED.items():
        name = name.replace(theirs, ours)
    if not (stacked := _STACKED.fullmatch(name)):
        yield name, tensor
        return
    path, joined, bias = stacked.groups()
    modules = ["gate_proj", "up_proj"] if joined == "gate_up_proj" else ["down_proj"]
    matrix = _matrix(joined, experts, shape.hidden_size)
    split = _interleaved if ARCHITECTURES[shape.family].experts == "gpt_oss" else _consecutive
    parts = split(tensor, experts.count, len(modules), matrix[:1] if bias else matrix)
    for index, part in enumerate(parts):
        expert, module = divmod(index, len(modules))
        yield f"{path}.{expert}.{modules[module]}.{'bias' if bias else 'weight'}", part


def _matrix(joined: str, experts: Experts, hidden: int) -> tuple[int, ...]:
    return (experts.size, hidden) if joined == "gate_up_proj" else (hidden, experts.size)


def _consecutive(
    tensor: CheckpointTensor, experts: int, modules: int, part: tuple[int, ...]
) -> list[CheckpointTensor]:
    """From [expert][module][output][input]."""
    tensor.checked((experts, modules * part[0], *part[1:]))
    return [tensor.part(index, part) for index in range(experts * modules)]


def _interleaved(
    tensor: CheckpointTensor, experts: int, modules: int, part: tuple[int, ...]
) -> list[CheckpointTensor]:
    """From gpt-oss's [expert][input][output][module]."""
    stored = (*part[1:], part[0] * modules)
    tensor.checked((experts, *stored))

    def read(expert: int, module: int) -> NDArray[np.float32]:
        return tensor.part(expert, stored).floats().T[module::modules]

    return [tensor.computed(part, partial(read, *divmod(it, modules))) for it in range(experts * modules)]
