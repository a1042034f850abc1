"""A layer's attention. It takes and returns [token][hidden], and `kv` is the layer's part of the cache."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from tercet_core.shape import LatentAttention, ModelShape
from tercet_workers.backends.torch.batch import DeviceBatch
from tercet_workers.backends.torch.operators import Operators
from tercet_workers.backends.torch.plain_operators import rotate, store, tiles, weigh_values
from tercet_workers.backends.torch.weights import WeightLoader

_LATENT_EPSILON = 1e-6  # Fixed in DeepSeek's code and in transformers, whatever `rms_norm_eps` is.


class GroupedAttentionLayer:
    """Attention with a key and a value for each group of heads."""

    def __init__(
        self, shape: ModelShape, weights: WeightLoader, operators: Operators, window: int | None
    ) -> None:
        self._operators = operators
        self._window = window
        self._qkv = weights.linear("q_proj", "k_proj", "v_proj")
        self._qk_norm = weights.vector("q_norm", "k_norm") if shape.qk_norm else None
        self._sinks = weights.vector("sinks") if shape.attention_sinks else None
        self._output = weights.linear("o_proj")

    def __call__(self, hidden: Tensor, rotation: Tensor, kv: Tensor, batch: DeviceBatch) -> Tensor:
        qkv = self._qkv(hidden)
        self._operators.rotate_and_store(qkv, self._qk_norm, rotation, batch.slots, kv)
        return self._output(self._operators.attend(qkv, kv, batch, self._window, self._sinks))


class LatentAttentionLayer:
    """DeepSeek's attention (MLA), computed on the cached latents as they are.

    The matrix that would expand a latent into each head's key is applied to the queries instead, and the one
    for values to the result. So a step never expands the context.
    """

    def __init__(self, shape: ModelShape, latent: LatentAttention, weights: WeightLoader) -> None:
        self._shape, self._latent = shape, latent
        self._plain_size = shape.head_size - latent.rotary_size
        self._to_query_latent = None
        if latent.query_rank:
            self._to_query_latent = weights.linear("q_a_proj"), weights.vector("q_a_layernorm")
        self._to_queries = weights.linear("q_b_proj" if latent.query_rank else "q_proj")
        self._to_latent = weights.linear("kv_a_proj_with_mqa")
        self._latent_norm = weights.vector("kv_a_layernorm")
        expansion = weights.matrix("kv_b_proj").view(shape.heads, -1, latent.rank)
        self._to_keys, self._to_values = torch.split(expansion, [self._plain_size, latent.value_size], dim=1)
        self._output = weights.linear("o_proj")

    def __call__(self, hidden: Tensor, rotation: Tensor, kv: Tensor, batch: DeviceBatch) -> Tensor:
        rank = self._latent.rank
        latent, rotary = self._to_latent(hidden)[:, None].tensor_split([rank], dim=2)
        new = torch.cat((_norm(latent, self._latent_norm), self._rotate(rotary, rotation)), dim=2)
        store(kv[0], batch.slots, new)
        queries = self._queries(hidden, rotation)
        attended = hidden.new_empty((*queries.shape[:2], rank))
        for tokens, (keys,), visible in tiles(kv, batch, window=None):
            attended[:, tokens] = weigh_values(queries[:, tokens], keys, keys[..., :rank], visible)
        return self._output((attended @ self._to_values.mT).transpose(0, 1).flatten(1))

    def _queries(self, hidden: Tensor, rotation: Tensor) -> Tensor:
        """Scaled, as [head][token][dimension of a cached vector]."""
        if self._to_query_latent:
            compress, norm = self._to_query_latent
            hidden = _norm(compress(hidden), norm).to(hidden.dtype)
        queries = self._to_queries(hidden).view(len(hidden), self._shape.heads, -1)
        plain, rotary = queries.tensor_split([self._plain_size], dim=2)
        parts = (
            (plain.transpose(0, 1) @ self._to_keys).float(),
            self._rotate(rotary, rotation).transpose(0, 1),
        )
        return torch.cat(parts, dim=2).mul_(self._shape.attention_scale)

    def _rotate(self, heads: Tensor, rotation: Tensor) -> Tensor:
        if self._latent.interleaved:
            heads = torch.cat((heads[..., 0::2], heads[..., 1::2]), dim=2)
        return rotate(heads.float(), rotation)


def _norm(values: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(values.float(), [len(weight)], weight, _LATENT_EPSILON)
