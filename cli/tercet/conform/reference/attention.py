"""One layer's attention: full, in a sliding window, or latent. Arrays are [head][token][dimension]."""

import numpy as np

from tercet.conform.kv import Floats
from tercet.conform.reference.rope import rotate, to_halves
from tercet.conform.reference.weights import Weights, log_softmax
from tercet_core.shape import LatentAttention, ModelShape
from tercet_proto.encodings import LayerArrays

_LATENT_EPSILON = 1e-6
"""transformers normalises latents with this, whatever `rms_norm_eps` is."""


class Attention:
    """The attention of the tokens in `hidden`, which are at the positions from `start` on."""

    def __init__(self, shape: ModelShape, layer: int, weights: Weights, hidden: Floats, start: int) -> None:
        self._shape, self._layer, self._weights, self._hidden = shape, layer, weights, hidden
        self._positions = np.arange(start, start + len(hidden))

    def kv(self) -> LayerArrays:
        """What pages hold for these tokens."""
        if latent := self._shape.latent:
            normalised = self._weights.norm("kv_a_layernorm", self.raw_latent(latent), _LATENT_EPSILON)
            rotary = self._heads("kv_a_proj_with_mqa", self._hidden, 1)[..., latent.rank :]
            keys = np.concatenate([normalised, self._rope(rotary)], axis=-1)
            return LayerArrays(keys, keys[..., :0])
        keys, values = (self._heads(f"{part}_proj", self._hidden, self._shape.kv_heads) for part in "kv")
        return LayerArrays(
            self._rope(self._weights.norm("k_norm", keys) if self._shape.qk_norm else keys), values
        )

    def raw_latent(self, latent: LatentAttention) -> Floats:
        return self._heads("kv_a_proj_with_mqa", self._hidden, 1)[..., : latent.rank]

    def output(self, kv: LayerArrays) -> Floats:
        """`kv` has every position up to the last of these tokens."""
        shape = self._shape
        keys, values = self._expand(kv.keys, shape.latent) if shape.latent else kv
        distances = self._positions[:, None] - np.arange(keys.shape[1])
        unseen = (distances < 0) | (distances >= (shape.window_of(self._layer) or keys.shape[1]))
        sinks = self._weights["sinks"] if shape.attention_sinks else np.full(shape.heads, -np.inf, np.float32)
        mixed = []
        for head, queries in enumerate(self._queries()):
            kv_head = head * len(keys) // shape.heads
            scores = queries @ keys[kv_head].T * np.float32(shape.attention_scale)
            scores[unseen] = -np.inf
            with_sink = np.pad(scores, ((0, 0), (0, 1)), constant_values=sinks[head])
            mixed.append(np.exp(log_softmax(with_sink))[:, :-1] @ values[kv_head])
        return self._weights.linear("o_proj", np.concatenate(mixed, axis=-1))

    def _queries(self) -> Floats:
        shape, weights = self._shape, self._weights
        if shape.latent and shape.latent.query_rank:
            compressed = weights.norm(
                "q_a_layernorm", weights.linear("q_a_proj", self._hidden), _LATENT_EPSILON
            )
            queries = self._heads("q_b_proj", compressed, shape.heads)
        else:
            queries = self._heads("q_proj", self._hidden, shape.heads)
        if shape.qk_norm:
            queries = weights.norm("q_norm", queries)
        plain, rotary = np.split(queries, [shape.head_size - shape.rotary_size], axis=-1)
        return np.concatenate([plain, self._rope(rotary)], axis=-1)

    def _expand(self, cached: Floats, latent: LatentAttention) -> LayerArrays:
        """Every head's keys and values. The heads share the rotary part."""
        expanded = self._heads("kv_b_proj", cached[0, :, : latent.rank], self._shape.heads)
        plain, values = np.split(expanded, [-latent.value_size], axis=-1)
        rotary = np.repeat(cached[..., latent.rank :], self._shape.heads, axis=0)
        return LayerArrays(np.concatenate([plain, rotary], axis=-1), values)

    def _heads(self, module: str, inputs: Floats, count: int) -> Floats:
        return self._weights.linear(module, inputs).reshape(len(inputs), count, -1).swapaxes(0, 1)

    def _rope(self, heads: Floats) -> Floats:
        shape = self._shape
        if self._layer in shape.layers_without_rope:
            return heads
        paired = to_halves(heads) if shape.latent and shape.latent.interleaved else heads
        return rotate(shape, paired, self._positions) * np.float32(shape.rope_factor)
