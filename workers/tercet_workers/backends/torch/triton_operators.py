"""The operators as Triton kernels: their grids and tile sizes. With TRITON_INTERPRET=1 a CPU runs them."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tercet_core.shape import ModelShape
from tercet_workers.backends.torch import kernels
from tercet_workers.backends.torch.batch import TILE_FIELDS, DeviceBatch
from tercet_workers.backends.torch.cache import BLOCK_TOKENS
from tercet_workers.backends.torch.tiles import LEAST_DOT, fit_tile

_FEATURE_SPAN = 1024
_HEAD_SPAN = 16


class TritonOperators:
    """The `Operators` for a GPU."""

    def __init__(self, shape: ModelShape, kv_dtype: torch.dtype, shared_bytes: int) -> None:
        """`shared_bytes` is the most shared memory that the device gives one block."""
        self._shape = shape
        group = shape.heads // shape.kv_heads
        self._decode_rows: int = max(LEAST_DOT, next_power_of_2(group))
        width = max(LEAST_DOT, next_power_of_2(shape.head_size))
        self._tile = fit_tile(self._decode_rows, width, kv_dtype.itemsize, shared_bytes)
        self.tile_tokens = self._tile.rows // group
        self._heads = {"HEADS": shape.heads, "SIZE": shape.head_size, "WIDTH": width}
        self._layout = {**self._heads, "KV_HEADS": shape.kv_heads, "BLOCK": BLOCK_TOKENS}

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        output, (tokens, size) = torch.empty_like(update), update.shape
        constants = {"SIZE": size, "WIDTH": next_power_of_2(size), "EPSILON": self._shape.norm_epsilon}
        kernels.add_and_norm[tokens,](residual, update, weight, output, **constants, num_warps=8)
        return output

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotation: Tensor, slots: Tensor, kv: Tensor
    ) -> None:
        shape, largest = self._shape, torch.finfo(kv.dtype).max
        constants = {**self._layout, "SPAN": _HEAD_SPAN, "EPSILON": shape.norm_epsilon, "LARGEST": largest}
        grid = len(qkv), cdiv(shape.heads + 2 * shape.kv_heads, _HEAD_SPAN)
        kernels.rotate_and_store[grid](qkv, qk_norm, rotation, slots, kv[0], kv[1], **constants)

    def attend(
        self, qkv: Tensor, kv: Tensor, batch: DeviceBatch, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        shape = self._shape
        output = qkv.new_empty((len(qkv), shape.heads * shape.head_size))
        inputs, blocks = (qkv, kv[0], kv[1], sinks), batch.blocks
        scale = math.log2(math.e) * shape.attention_scale
        constants = {**self._layout, "SPAN": self._tile.span, "SCALE": scale, "WINDOW": window or 0}
        if count := len(tiles := batch.prompt_tiles) // TILE_FIELDS:
            options = {"ROWS": self._tile.rows, "SPLITS": 1, "num_warps": 8}
            kernels.attend[shape.kv_heads, count, 1](
                *inputs, tiles, blocks, output, None, **constants, **options
            )
        if count := len(tiles := batch.decode_tiles) // TILE_FIELDS:
            splits = _splits(count)
            parts = qkv.new_empty((count, shape.heads, splits, shape.head_size), dtype=torch.float32)
            log_totals = parts.new_empty(parts.shape[:3])
            kernels.attend[shape.kv_heads, count, splits](
                *inputs, tiles, blocks, parts, log_totals, **constants, ROWS=self._decode_rows, SPLITS=splits
            )
            kernels.merge[count, shape.heads](parts, log_totals, tiles, output, **self._heads, SPLITS=splits)
        return output

    def activate(self, gate_up: Tensor) -> Tensor:
        tokens, size = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty((tokens, size))
        kernels.activate[tokens, cdiv(size, _FEATURE_SPAN)](gate_up, output, SIZE=size, SPAN=_FEATURE_SPAN)
        return output


def _splits(rows: int) -> int:
    """Enough programs to fill a GPU. A graph fixes the number, so it cannot depend on the contexts."""
    return 32 if rows <= 2 else 8 if rows <= 32 else 2
