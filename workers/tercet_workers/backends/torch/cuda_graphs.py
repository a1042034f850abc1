"""Decode steps as CUDA graphs, since launching a step's kernels one by one takes longer than running them.

A graph reads from fixed addresses. So a batch is padded to one of a few sizes and copied into one buffer,
of which each size's graph has its own views.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row
from tercet_workers.backends.torch.batch import PackedBatch, pack
from tercet_workers.backends.torch.cache import PAGE_BLOCKS
from tercet_workers.backends.torch.model import TorchDecoder

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]


class DecodeGraphs:
    """One recorded decode step for each of `BATCH_SIZES`."""

    def __init__(self, model: TorchDecoder, context: int, record: Recorder) -> None:
        self._padding = Row([0], 0, 1, [model.cache.spare_page], samples=1)
        most = BATCH_SIZES[-1]
        room = len(self._pack([], most).values) + most * (context // PAGE_TOKENS) * PAGE_BLOCKS
        self._buffer = torch.zeros(room, dtype=torch.int32, device=model.device)
        self._steps: dict[int, Step] = {}
        for size in reversed(BATCH_SIZES):  # Smaller graphs reuse the memory of larger ones.
            batch = self._fill([], size).views(self._buffer)
            self._steps[size] = record(partial(model.forward, batch))

    def accepts(self, rows: Sequence[Row]) -> bool:
        return len(rows) <= BATCH_SIZES[-1] and all(row.end - row.start == row.samples == 1 for row in rows)

    def logits(self, rows: Sequence[Row]) -> Tensor:
        """Replay a graph. The result is valid until the next call."""
        size = BATCH_SIZES[bisect_left(BATCH_SIZES, len(rows))]
        self._fill(rows, size)
        return self._steps[size]()[: len(rows)]

    def _fill(self, rows: Sequence[Row], size: int) -> PackedBatch:
        packed = self._pack(rows, size)
        self._buffer[: len(packed.values)].copy_(torch.from_numpy(packed.values), non_blocking=True)
        return packed

    def _pack(self, rows: Sequence[Row], size: int) -> PackedBatch:
        return pack([*rows, *[self._padding] * (size - len(rows))], tile_tokens=1)


def cuda_recorder() -> Recorder:
    pool = torch.cuda.graph_pool_handle()

    def record(step: Step) -> Step:
        step()  # Kernels cannot be compiled or loaded while a graph is recorded.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    return record
