"""The forward pass. Matrix products are PyTorch's, and `Operators` do all that lies between them.

Nothing here reads a tensor's values on the host, so a step can be recorded as a CUDA graph.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from tercet_core.shape import ModelShape
from tercet_workers.backends.architecture import inverse_frequencies
from tercet_workers.backends.torch.batch import DeviceBatch
from tercet_workers.backends.torch.cache import TorchKvCache
from tercet_workers.backends.torch.weights import DecoderWeights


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
