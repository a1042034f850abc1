"""The operators in plain PyTorch. CPUs run them, and the Triton kernels are tested against them."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from tercet_core.shape import ModelShape
from tercet_workers.backends.torch.batch import TILE_FIELDS, DeviceBatch
from tercet_workers.backends.torch.cache import BLOCK_TOKENS


class PlainOperators:
    """The `Operators` for any device."""

    tile_tokens = 256

    def __init__(self, shape: ModelShape) -> None:
        self._shape = shape

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        return self._norm(residual.add_(update), weight).to(update.dtype)

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotation: Tensor, slots: Tensor, kv: Tensor
    ) -> None:
        queries, keys, values = self._heads(qkv)
        query_norm, key_norm = (None, None) if qk_norm is None else qk_norm.chunk(2)
        queries.copy_(self._rotate(queries, query_norm, rotation))
        block, place, largest = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS, torch.finfo(kv.dtype).max
        for cache, new in zip(kv, (self._rotate(keys, key_norm, rotation), values.float()), strict=True):
            cache[block, :, place] = new.clamp(-largest, largest).to(kv.dtype)

    def attend(self, qkv: Tensor, kv: Tensor, batch: DeviceBatch) -> Tensor:
        queries = self._heads(qkv)[0]
        output = torch.empty_like(queries, memory_format=torch.contiguous_format)
        tiles = torch.cat((batch.decode_tiles, batch.prompt_tiles)).view(-1, TILE_FIELDS)
        for first, count, start, table in tiles.tolist():
            end = start + count
            blocks = batch.blocks[table : table + (end - 1) // BLOCK_TOKENS + 1]
            keys, values = kv.index_select(1, blocks).transpose(1, 2).flatten(2, 3)[:, None, :, :end].float()
            visible = torch.ones((count, end), dtype=torch.bool, device=kv.device).tril(start)
            own = queries[None, first : first + count].transpose(1, 2).float()
            attended = scaled_dot_product_attention(own, keys, values, visible, enable_gqa=True)
            output[first : first + count] = attended[0].transpose(0, 1)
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
        low, high = (heads.float() if norm is None else self._norm(heads.float(), norm)).chunk(2, dim=2)
        cos, sin = rotation[:, None].chunk(2, dim=2)
        return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=2)
