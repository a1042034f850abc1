"""Reads a checkpoint's weights onto a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from tercet_workers.backends.checkpoint import CheckpointWeight
from tercet_workers.backends.tensors import CheckpointTensor


class Linear(NamedTuple):
    """A matrix as [output][input], with its bias."""

    matrix: Tensor
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.matrix, self.bias)


@dataclass(frozen=True, slots=True)
class WeightLoader:
    """Loads the modules of one part of a model. Given several, it joins their outputs."""

    stored: Mapping[tuple[int | None, int | None, str, int], CheckpointTensor]
    """By layer, expert, module and number of dimensions."""
    dtype: torch.dtype
    device: torch.device
    layer: int | None = None
    expert: int | None = None

    @classmethod
    def of(cls, weights: Sequence[CheckpointWeight], dtype: torch.dtype, device: torch.device) -> Self:
        stored = {(it.layer, it.expert, it.module, len(it.tensor.shape)): it.tensor for it in weights}
        return cls(stored, dtype, device)

    def in_layer(self, layer: int) -> Self:
        return replace(self, layer=layer)

    def in_expert(self, expert: int) -> Self:
        return replace(self, expert=expert)

    def in_f32(self) -> Self:
        return replace(self, dtype=torch.float32)

    def vector(self, *modules: str) -> Tensor:
        """In f32."""
        parts = [self.stored[self.layer, self.expert, module, 1].floats() for module in modules]
        return torch.from_numpy(np.concatenate(parts)).to(self.device)

    def matrix(self, *modules: str) -> Tensor:
        """Rounded to bf16 whatever `dtype` is, as the model's fingerprint says that it is."""
        parts = [self.stored[self.layer, self.expert, module, 2] for module in modules]
        heights = [part.shape[0] for part in parts]
        joined = torch.empty((sum(heights), parts[0].shape[1]), dtype=self.dtype, device=self.device)
        for part, target in zip(parts, torch.split(joined, heights), strict=True):
            for first, rows in part.bf16_rows():
                target[first : first + len(rows)] = torch.from_numpy(rows).view(torch.bfloat16)
        return joined

    def linear(self, *modules: str) -> Linear:
        has_bias = (self.layer, self.expert, modules[0], 1) in self.stored
        return Linear(self.matrix(*modules), self.vector(*modules).to(self.dtype) if has_bias else None)
