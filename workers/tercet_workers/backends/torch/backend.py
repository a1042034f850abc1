"""The `Backend` interface over a PyTorch model: check a step, run or replay it, and sample."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from tercet_workers.backends.base import NumberFormat, Row, Sampled
from tercet_workers.backends.torch.batch import pack
from tercet_workers.backends.torch.checks import StepLimits, check_step
from tercet_workers.backends.torch.cuda_graphs import DecodeGraphs
from tercet_workers.backends.torch.model import TorchDecoder
from tercet_workers.backends.torch.sampling import sample


class TorchBackend:
    """The PyTorch back end, on a CPU or a GPU."""

    def __init__(
        self, model: TorchDecoder, graphs: DecodeGraphs | None, limits: StepLimits, description: str
    ) -> None:
        self.description = description
        self.weight_format = "bf16"
        self.folds = False
        self.kv_format: NumberFormat = model.cache.format
        self.max_step_tokens = limits.step_tokens
        self.max_step_samples = limits.step_samples
        self._model: TorchDecoder | None = model
        self._graphs = graphs
        self._limits = limits

    def run(self, rows: Sequence[Row], layers: range | None = None) -> list[list[Sampled]]:
        model = self._open()
        if layers is not None:
            raise ValueError("the torch back end runs all layers at once")
        check_step(rows, self._limits)
        if not rows:
            return []
        try:
            logits = self._logits(model, rows)
            samples = iter(() if logits is None else sample(logits, rows))
        finally:  # A failed step's pages are reused at once, so its queued kernels must not write later.
            _wait_for(model.device)
        return [list(islice(samples, row.samples)) for row in rows]

    def export_page(self, page: int) -> bytes:
        return self._open().cache.export_page(page)

    def import_page(self, page: int, data: bytes | bytearray | memoryview) -> None:
        self._open().cache.import_page(page, data)

    def close(self) -> None:
        self._model = self._graphs = None
        torch.cuda.empty_cache()

    def _logits(self, model: TorchDecoder, rows: Sequence[Row]) -> Tensor | None:
        if (graphs := self._graphs) and graphs.accepts(rows):
            return graphs.logits(rows)
        batch = pack(rows, model.operators.tile_tokens).to(model.device)
        hidden = model.run_layers(batch)
        return model.logits(batch, hidden) if len(batch.sampled) else None

    def _open(self) -> TorchDecoder:
        if (model := self._model) is None:
            raise RuntimeError("the back end is closed")
        return model


def _wait_for(device: torch.device) -> None:
    """CUDA repeats an error here for every later call, so the process must be replaced."""
    try:
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
    except RuntimeError as error:
        raise SystemExit(f"the GPU has failed, so this worker stops: {error}") from error
