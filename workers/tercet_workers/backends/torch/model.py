"""The model's weights and its forward pass. Matrix products are PyTorch's, and `Operators` do the rest.

The forward pass never reads a tensor's values on the host, so it can be recorded as a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from tercet_core.shape import ModelShape
from tercet_workers.backends.architecture import inverse_frequencies
from tercet_workers.backends.checkpoint import CheckpointWeight
from tercet_workers.backends.torch.batch import DeviceBatch
from tercet_workers.backends.torch.cache import TorchKvCache


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """The weights of one decoder layer, with the matrices that share an input joined."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    qk_norm: Tensor | None
    """The queries' weights, then the keys'."""
    attention_output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True, slots=True)
class DecoderWeights:
    """The weights of a whole model."""

    embedding: Tensor
    layers: list[LayerWeights]
    norm: Tensor
    output: Tensor


def load_weights(
    weights: Sequence[CheckpointWeight], shape: ModelShape, dtype: torch.dtype, device: torch.device
) -> DecoderWeights:
    """Matrices are rounded to bf16 whatever `dtype` is, as the model's fingerprint says that they are."""
    stored = {(weight.layer, weight.module, len(weight.tensor.shape)): weight.tensor for weight in weights}

    def vector(layer: int | None, *modules: str) -> Tensor:
        parts = [stored[layer, module, 1].floats() for module in modules]
        return torch.from_numpy(np.concatenate(parts)).to(device)

    def matrix(layer: int | None, *modules: str) -> Tensor:
        parts = [stored[layer, module, 2] for module in modules]
        heights = [part.shape[0] for part in parts]
        joined = torch.empty((sum(heights), parts[0].shape[1]), dtype=dtype, device=device)
        for part, target in zip(parts, torch.split(joined, heights), strict=True):
            for first, rows in part.bf16_rows():
                target[first : first + len(rows)] = torch.from_numpy(rows).view(torch.bfloat16)
        return joined

    qkv = ("q_proj", "k_proj", "v_proj")
    layers = [
        LayerWeights(
            attention_norm=vector(layer, "input_layernorm"),
            qkv=matrix(layer, *qkv),
            qkv_bias=vector(layer, *qkv).to(dtype) if shape.qkv_bias else None,
            qk_norm=vector(layer, "q_norm", "k_norm") if shape.qk_norm else None,
            attention_output=matrix(layer, "o_proj"),
            mlp_norm=vector(layer, "post_attention_layernorm"),
            gate_up=matrix(layer, "gate_proj", "up_proj"),
            down=matrix(layer, "down_proj"),
        )
        for layer in range(shape.layers)
    ]
    embedding = matrix(None, "embed_tokens")
    output = embedding if shape.tied_embeddings else matrix(None, "lm_head")
    return DecoderWeights(embedding, layers, vector(None, "norm"), output)


class Operators(Protocol):
    """The operations between matrix products. `kv` is one layer of the cache, and sums are in f32."""

    @property
    def tile_tokens(self) -> int:
        """The most tokens in a tile of attention."""

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        """Add the update to the residual in place, and return the sum's RMS norm in the update's dtype."""

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotation: Tensor, slots: Tensor, kv: Tensor
    ) -> None:
        """Apply the norm and RoPE. Queries change in place; keys and values go to the cache."""

    def attend(self, qkv: Tensor, kv: Tensor, batch: DeviceBatch) -> Tensor: ...

    def activate(self, gate_up: Tensor) -> Tensor:
        """SiLU of the first half, times the second."""


class TorchDecoder:
    """A decoder-only transformer over a paged KV cache."""

    def __init__(
        self, shape: ModelShape, weights: DecoderWeights, cache: TorchKvCache, operators: Operators
    ) -> None:
        self.cache = cache
        self.operators = operators
        self.device = weights.embedding.device
        self._weights = weights
        self._frequencies = torch.from_numpy(inverse_frequencies(shape)).to(self.device)

    def forward(self, batch: DeviceBatch) -> Tensor:
        return self.logits(batch, self.run_layers(batch))

    def run_layers(self, batch: DeviceBatch) -> tuple[Tensor, Tensor]:
        """Returns the residual and its last update, each [token][feature]. The next norm adds them."""
        operators, update = self.operators, self._weights.embedding.index_select(0, batch.tokens)
        residual = torch.zeros_like(update, dtype=torch.float32)
        angles = batch.positions[:, None] * self._frequencies
        rotation = torch.cat((angles.cos(), angles.sin()), dim=1)
        for layer, kv in zip(self._weights.layers, self.cache.layers, strict=True):
            normed = operators.add_and_norm(residual, update, layer.attention_norm)
            qkv = linear(normed, layer.qkv, layer.qkv_bias)
            operators.rotate_and_store(qkv, layer.qk_norm, rotation, batch.slots, kv)
            update = linear(operators.attend(qkv, kv, batch), layer.attention_output)
            normed = operators.add_and_norm(residual, update, layer.mlp_norm)
            update = linear(operators.activate(linear(normed, layer.gate_up)), layer.down)
        return residual, update

    def logits(self, batch: DeviceBatch, hidden: tuple[Tensor, Tensor]) -> Tensor:
        """[sample][token], in f32: bf16 would round a logit of 20 to the nearest eighth."""
        residual, update = (part.index_select(0, batch.sampled) for part in hidden)
        normed = self.operators.add_and_norm(residual, update, self._weights.norm)
        if normed.is_cuda:
            return torch.mm(normed, self._weights.output.T, out_dtype=torch.float32)
        return linear(normed, self._weights.output).float()
