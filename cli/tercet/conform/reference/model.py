"""The reference's forward pass."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tercet.conform.kv import Floats, Kv
from tercet.conform.reference.attention import Attention
from tercet.conform.reference.mlp import mixture, mlp
from tercet.conform.reference.weights import Weights, log_softmax
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import weight_files
from tercet_core.shape import ModelShape
from tercet_proto.encodings import LayerArrays
from tercet_workers.backends.checkpoint import read_checkpoint
from tercet_workers.backends.tensors import CheckpointTensor

_Place = tuple[int | None, int | None]
"""A tensor's layer and expert."""


class _Pass(NamedTuple):
    """What the layers gave for some tokens."""

    kv: Kv
    hidden: Floats
    raw_latents: list[Floats]


@dataclass(frozen=True)
class ReferenceModel:
    """The arithmetic follows `shape` alone, so a copy with another shape shows what a faulty worker gives."""

    folder: Path
    shape: ModelShape
    tensors: Mapping[_Place, Mapping[str, CheckpointTensor]]

    @classmethod
    def read(cls, folder: Path) -> Self:
        shape, tensors = read_shape(folder), defaultdict[_Place, dict[str, CheckpointTensor]](dict)
        for weight in read_checkpoint(weight_files(folder), shape):
            place = tensors[weight.layer, weight.expert]  # A module's matrix comes before its bias.
            place[f"{weight.module}.bias" if weight.module in place else weight.module] = weight.tensor
        return cls(folder, shape, tensors)

    def kv(self, tokens: Sequence[int], layers: int | None = None) -> Kv:
        """The KV of a sequence, in all layers or in this many first ones."""
        return self._run(tokens, None, layers or self.shape.layers).kv

    def raw_latents(self, tokens: Sequence[int]) -> list[Floats]:
        """Each latent layer's latent before its norm."""
        return self._run(tokens, None, self.shape.layers).raw_latents

    def logprobs(self, tokens: Sequence[int], last: int, past: Kv | None = None) -> Floats:
        """[position][token], after each of the last tokens. `past` is the KV that precedes `tokens`."""
        outer, hidden = self._weights(None), self._run(tokens, past, self.shape.layers).hidden
        output = "embed_tokens" if self.shape.tied_embeddings else "lm_head"
        scores = outer.linear(output, outer.norm("norm", hidden[-last:]))
        return log_softmax(scores / np.float32(self.shape.logits_divisor))

    def _run(self, tokens: Sequence[int], past: Kv | None, layers: int) -> _Pass:
        shape, share = self.shape, np.float32(self.shape.residual_multiplier)
        hidden = self._weights(None)["embed_tokens"][list(tokens)] * np.float32(shape.embedding_multiplier)
        kv, raw_latents = list[LayerArrays](), list[Floats]()
        for layer in range(layers):
            weights, start = self._weights(layer), past.tokens if past else 0
            attention = Attention(shape, layer, weights, weights.norm("input_layernorm", hidden), start)
            parts = [past.layers[layer], attention.kv()] if past else [attention.kv()]
            kv.append(LayerArrays(*(np.concatenate(it, axis=1) for it in zip(*parts, strict=True))))
            if shape.latent:
                raw_latents.append(attention.raw_latent(shape.latent))
            hidden = hidden + share * attention.output(kv[-1])
            normed = weights.norm("post_attention_layernorm", hidden)
            if experts := shape.experts_of(layer):
                hidden = hidden + share * mixture(normed, experts, weights, partial(self._weights, layer))
            else:
                hidden = hidden + share * mlp(normed, weights)
        return _Pass(Kv(shape.kv_spec.part(range(layers)), kv), hidden, raw_latents)

    def _weights(self, layer: int | None, expert: int | None = None) -> Weights:
        return Weights(self.tensors[layer, expert], self.shape.norm_epsilon)
