"""A step's rows as one array of integers, so that they reach the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row
from tercet_workers.backends.torch.cache import PAGE_BLOCKS

TILE_FIELDS = 4
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.


class DeviceBatch(NamedTuple):
    """A step's indices on the device.

    Attention works on tiles: runs of one row's tokens. A tile is four numbers: the index of its first token
    in the step, how many it has, the first one's position, and where the row's part of `blocks` begins.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """Where each token's KV goes: its block times BLOCK_TOKENS, plus its place in the block."""
    sampled: Tensor
    """The indices of the tokens after which to sample."""
    decode_tiles: Tensor
    """Those of rows with one token."""
    prompt_tiles: Tensor
    blocks: Tensor
    """Every row's block table. It comes last, so that nothing else moves as contexts grow."""


class PackedBatch(NamedTuple):
    """A batch on the host: its fields in one array, and the size of each."""

    values: NDArray[np.int32]
    sizes: list[int]

    def views(self, copy: Tensor) -> DeviceBatch:
        """The batch within a copy of `values`. Its `blocks` take all that is left."""
        *starts, last = _starts(self.sizes)
        parts = [copy[start : start + size] for start, size in zip(starts, self.sizes[:-1], strict=True)]
        return DeviceBatch(*parts, copy[last:])  # type: ignore[call-arg]

    def to(self, device: torch.device) -> DeviceBatch:
        return self.views(upload(self.values, device))


def pack(rows: Sequence[Row], tile_tokens: int) -> PackedBatch:
    tokens: list[int] = []
    positions: list[int] = []
    tables: list[int] = []
    sampled: list[int] = []
    decode_tiles: list[int] = []
    prompt_tiles: list[int] = []
    pages: list[int] = []
    for row in rows:
        count = row.end - row.start
        tiles = decode_tiles if count == 1 else prompt_tiles
        for at in range(0, count, tile_tokens):
            tiles += len(tokens) + at, min(tile_tokens, count - at), row.start + at, len(pages) * PAGE_BLOCKS
        tokens += row.tokens[row.start : row.end]
        positions += range(row.start, row.end)
        tables += [len(pages)] * count
        sampled += range(len(tokens) - row.samples, len(tokens))
        pages += row.pages[: (row.end - 1) // PAGE_TOKENS + 1]

    table, (page, offset) = np.array(pages), np.divmod(np.array(positions, np.int64), PAGE_TOKENS)
    slots = table[np.add(page, tables)] * PAGE_TOKENS + offset
    blocks = (table[:, None] * PAGE_BLOCKS + np.arange(PAGE_BLOCKS)).ravel()
    parts = (tokens, positions, slots, sampled, decode_tiles, prompt_tiles, blocks)
    sizes = [len(part) for part in parts]
    starts = _starts(sizes)
    values = np.zeros(starts[-1] + sizes[-1], np.int32)
    for start, part in zip(starts, parts, strict=True):
        values[start : start + len(part)] = part
    return PackedBatch(values, sizes)


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that it has queued."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes[:-1]), initial=0))
