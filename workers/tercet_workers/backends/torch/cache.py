"""The KV cache, and its pages to and from the wire layout.

On CUDA, pages move through pinned memory on a stream of their own, so they do not wait for a running step.
The two streams need no ordering: a step has finished when `run` returns, and a copy when its call does.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tercet_core.shape import ModelShape
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import NumberFormat

BLOCK_TOKENS = 16
PAGE_BLOCKS = PAGE_TOKENS // BLOCK_TOKENS
DTYPES: dict[NumberFormat, torch.dtype] = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


class TorchKvCache:
    """All of a model's hot pages in one tensor, in blocks of `BLOCK_TOKENS`."""

    def __init__(self, shape: ModelShape, pages: int, format: NumberFormat, device: torch.device) -> None:
        self.format = format
        self.pages = pages
        self.spare_page = pages
        """Written by the rows that pad a batch."""
        dtype, on_gpu = DTYPES[format], device.type == "cuda"
        layer = shape.kv_spec.by_layer[0]  # Layers differ only in their windows, which pages ignore.
        parts, block = 1 if layer.latent_size else 2, (layer.heads, BLOCK_TOKENS, layer.key_size)
        blocks = (pages + 1) * PAGE_BLOCKS
        self.layers = torch.zeros((shape.layers, parts, blocks, *block), dtype=dtype, device=device)
        """[layer][key, value][block][KV head][token][dimension]. A latent layer has only keys."""
        self._staging = torch.empty(self._in_wire_order(0).shape, dtype=dtype, pin_memory=on_gpu)
        self._bytes = self._staging.view(-1).view(torch.uint8).numpy()
        self._stream = torch.cuda.Stream(priority=-1) if on_gpu else None  # type: ignore[no-untyped-call]
        self._lock = threading.Lock()

    def export_page(self, page: int) -> bytes:
        self._check(page)
        with self._lock:
            with self._on_copy_stream():
                self._staging.copy_(self._in_wire_order(page), non_blocking=True)
            return self._bytes.tobytes()

    def import_page(self, page: int, data: bytes | bytearray | memoryview) -> None:
        self._check(page)
        values = np.frombuffer(data, np.uint8)
        if values.size != self._bytes.size:
            raise ValueError(f"a page has {self._bytes.size} bytes, not {values.size}")
        with self._lock, self._on_copy_stream():
            self._bytes[:] = values
            self._in_wire_order(page).copy_(self._staging, non_blocking=True)

    def _check(self, page: int) -> None:
        if not 0 <= page < self.pages:
            raise ValueError(f"page {page} is not between 0 and {self.pages - 1}")

    def _in_wire_order(self, page: int) -> Tensor:
        """A view: [layer][key, value][KV head][block][token][dimension]."""
        return self.layers[:, :, page * PAGE_BLOCKS : (page + 1) * PAGE_BLOCKS].transpose(2, 3)

    @contextmanager
    def _on_copy_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
