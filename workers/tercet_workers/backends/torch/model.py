"""The model's forward pass. Matrix products are PyTorch's, and `Operators` do the rest."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from tercet_core.shape import ModelShape
from tercet_workers.backends.architecture import inverse_frequencies
from tercet_workers.backends.torch.attention import GroupedAttentionLayer, LatentAttentionLayer
from tercet_workers.backends.torch.batch import DeviceBatch
from tercet_workers.backends.torch.cache import TorchKvCache
from tercet_workers.backends.torch.mlp import MixtureOfExperts, Mlp
from tercet_workers.backends.torch.operators import Operators
from tercet_workers.backends.torch.weights import WeightLoader


class DecoderLayer(NamedTuple):
    """The parts of one layer, with their weights."""

    attention_norm: Tensor
    attention: GroupedAttentionLayer | LatentAttentionLayer
    has_rope: bool
    mlp_norm: Tensor
    mlp: Mlp | MixtureOfExperts


class TorchDecoder:
    """A decoder-only transformer over a paged KV cache."""

    def __init__(
        self, shape: ModelShape, weights: WeightLoader, cache: TorchKvCache, operators: Operators
    ) -> None:
        self.cache = cache
        self.operators = operators
        self.device = weights.device
        self.can_be_recorded = not (shape.experts or shape.latent)
        """As a CUDA graph, which needs a forward pass that never reads a tensor's values on the host."""
        self._shape = shape
        self._layers = [self._load_layer(layer, weights.in_layer(layer)) for layer in range(shape.layers)]
        self._embedding = weights.matrix("embed_tokens")
        self._norm = weights.vector("norm")
        self._output = self._embedding if shape.tied_embeddings else weights.matrix("lm_head")
        self._frequencies = torch.from_numpy(inverse_frequencies(shape)).to(self.device)

    def forward(self, batch: DeviceBatch) -> Tensor:
        return self.logits(batch, self.run_layers(batch))

    def run_layers(self, batch: DeviceBatch) -> tuple[Tensor, Tensor]:
        """Returns the residual and its last update, each [token][feature]. The next norm adds them."""
        shape, add_and_norm = self._shape, self.operators.add_and_norm
        update = _scaled(self._embedding.index_select(0, batch.tokens), shape.embedding_multiplier)
        residual = torch.zeros_like(update, dtype=torch.float32)
        angles = batch.positions[:, None] * self._frequencies
        rotation = _scaled(_rotation(angles), shape.rope_factor)
        no_rotation = _rotation(torch.zeros_like(angles)) if shape.layers_without_rope else rotation
        for layer, kv in zip(self._layers, self.cache.layers, strict=True):
            normed = add_and_norm(residual, update, layer.attention_norm)
            update = layer.attention(normed, rotation if layer.has_rope else no_rotation, kv, batch)
            normed = add_and_norm(residual, _scaled(update, shape.residual_multiplier), layer.mlp_norm)
            update = _scaled(layer.mlp(normed), shape.residual_multiplier)
        return residual, update

    def logits(self, batch: DeviceBatch, hidden: tuple[Tensor, Tensor]) -> Tensor:
        """[sample][token], in f32: bf16 would round a logit of 20 to the nearest eighth."""
        residual, update = (part.index_select(0, batch.sampled) for part in hidden)
        normed = self.operators.add_and_norm(residual, update, self._norm)
        if normed.is_cuda:
            logits = torch.mm(normed, self._output.T, out_dtype=torch.float32)
        else:
            logits = linear(normed, self._output).float()
        return _scaled(logits, 1 / self._shape.logits_divisor)

    def _load_layer(self, layer: int, weights: WeightLoader) -> DecoderLayer:
        shape, operators, experts = self._shape, self.operators, self._shape.experts_of(layer)
        return DecoderLayer(
            attention_norm=weights.vector("input_layernorm"),
            attention=(
                LatentAttentionLayer(shape, shape.latent, weights)
                if shape.latent
                else GroupedAttentionLayer(shape, weights, operators, shape.window_of(layer))
            ),
            has_rope=layer not in shape.layers_without_rope,
            mlp_norm=weights.vector("post_attention_layernorm"),
            mlp=MixtureOfExperts(experts, weights, operators)
            if experts
            else Mlp(weights, operators.activate),
        )


def _rotation(angles: Tensor) -> Tensor:
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def _scaled(values: Tensor, factor: float) -> Tensor:
    """In place. A factor of 1 launches no kernel."""
    return values if factor == 1 else values.mul_(factor)
