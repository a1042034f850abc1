"""The operators in plain PyTorch. CPUs run them, and the Triton kernels are tested against them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from tercet_core.shape import ModelShape
from tercet_workers.backends.torch.batch import TILE_FIELDS, DeviceBatch
from tercet_workers.backends.torch.cache import BLOCK_TOKENS

_TILE_TOKENS = 256
_TILE_QUERIES = 1024  # Bounds the memory of `weigh_values`, which holds every score of a tile.


class Tile(NamedTuple):
    """A run of one row's tokens, with the part of the cache that they attend to."""

    tokens: slice
    kv: Tensor
    """[key, value][KV head][position][dimension], in f32."""
    visible: Tensor
    """[token][position]"""


class PlainOperators:
    """The `Operators` for any device."""

    def __init__(self, shape: ModelShape) -> None:
        self._shape = shape
        holds_scores = shape.latent or shape.attention_sinks
        self.tile_tokens = max(1, _TILE_QUERIES // shape.heads) if holds_scores else _TILE_TOKENS

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        return self._norm(residual.add_(update), weight).to(update.dtype)

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotation: Tensor, slots: Tensor, kv: Tensor
    ) -> None:
        queries, keys, values = self._heads(qkv)
        query_norm, key_norm = (None, None) if qk_norm is None else qk_norm.chunk(2)
        queries.copy_(self._rotate(queries, query_norm, rotation))
        store(kv[0], slots, self._rotate(keys, key_norm, rotation))
        store(kv[1], slots, values.float())

    def attend(
        self, qkv: Tensor, kv: Tensor, batch: DeviceBatch, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        queries, scale = self._heads(qkv)[0], self._shape.attention_scale
        output = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for tokens, (keys, values), visible in tiles(kv, batch, window):
            own = queries[tokens].transpose(0, 1).float()
            if sinks is None:
                inputs = own[None], keys[None], values[None], visible
                attended = scaled_dot_product_attention(*inputs, scale=scale, enable_gqa=True)[0]
            else:
                attended = weigh_values(own * scale, keys, values, visible, sinks)
            output[tokens] = attended.transpose(0, 1)
        return output.flatten(1)

    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        return silu(gate).mul_(up).to(gate_up.dtype)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of the queries, keys and values as [token][head][dimension]."""
        shape = self._shape
        heads = qkv.view(len(qkv), -1, shape.head_size)
        return torch.split(heads, [shape.heads, shape.kv_heads, shape.kv_heads], dim=1)

    def _norm(self, values: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(values, [len(weight)], weight, self._shape.norm_epsilon)

    def _rotate(self, heads: Tensor, norm: Tensor | None, rotation: Tensor) -> Tensor:
        return rotate(heads.float() if norm is None else self._norm(heads.float(), norm), rotation)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """RoPE on [token][head][dimension]. `rotation` has each token's cosines, then its sines."""
    low, high = heads.chunk(2, dim=2)
    cos, sin = rotation[:, None].chunk(2, dim=2)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=2)


def store(cache: Tensor, slots: Tensor, new: Tensor) -> None:
    """Write [token][KV head][dimension] into a layer's keys or values."""
    largest = torch.finfo(cache.dtype).max
    cache[slots // BLOCK_TOKENS, :, slots % BLOCK_TOKENS] = new.clamp(-largest, largest).to(cache.dtype)


def tiles(kv: Tensor, batch: DeviceBatch, window: int | None) -> Iterator[Tile]:
    """Positions before the window are not read."""
    listed = torch.cat((batch.decode_tiles, batch.prompt_tiles)).view(-1, TILE_FIELDS)
    for first, count, start, table in listed.tolist():
        oldest, end = max(0, start - window + 1) if window else 0, start + count
        first_block, skipped = divmod(oldest, BLOCK_TOKENS)
        blocks = batch.blocks[table + first_block : table + (end - 1) // BLOCK_TOKENS + 1]
        seen = (
            kv.index_select(1, blocks).transpose(1, 2).flatten(2, 3)[:, :, skipped : skipped + end - oldest]
        )
        visible = torch.ones((count, end - oldest), dtype=torch.bool, device=kv.device).tril(start - oldest)
        if window:
            visible = visible.triu(start - oldest - window + 1)
        yield Tile(slice(first, first + count), seen.float(), visible)


def weigh_values(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Attention of scaled queries, as [head][token][dimension]. It never copies a KV head for each query."""
    heads, tokens, size = queries.shape
    scores = (queries.reshape(len(keys), -1, size) @ keys.mT).view(heads, tokens, -1)
    scores.masked_fill_(~visible, -math.inf)
    weights = scores.softmax(-1)
    if sinks is not None:  # The share of the softmax that the sink leaves.
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    return (weights.view(len(keys), -1, keys.shape[1]) @ values).view(heads, tokens, -1)
