"""The back end for a model whose matrices leave memory. Its norms, biases and KV pages stay."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence

from tercet_core.errors import UnsupportedModelError
from tercet_workers.backends.base import BackendConfig, Row, Sampled
from tercet_workers.backends.fused import _native
from tercet_workers.backends.fused.backend import FusedBackend
from tercet_workers.backends.packed import PackedFile, blank


class SwappingBackend(FusedBackend):
    """A `FusedBackend` that `Swaps`. Steps read the mapped file itself, so a load copies nothing."""

    def __init__(
        self,
        model: _native.Model,
        config: BackendConfig,
        description: str,
        file: PackedFile,
        pack: Callable[[], None],
    ) -> None:
        """`pack` stores the checkpoint's matrices in the model."""
        super().__init__(model, config, description)
        self._file = file
        self._pack = pack
        self._checksum = b""
        self.load_weights()

    def run(self, rows: Sequence[Row], layers: range | None = None) -> list[list[Sampled]]:
        if self._file.changed:
            self.load_weights()
        return super().run(rows, layers)

    def load_weights(self) -> None:
        model = self._open()
        _native.lend(model, None)
        _native.lend(model, self._mapped() or self._packed(model))

    def unload_weights(self) -> None:
        _native.lend(self._open(), None)
        self.rest()

    def close(self) -> None:
        super().close()
        self._file.close()

    def _mapped(self) -> mmap.mmap | None:
        if matrices := self._file.map():
            self._require_same(self._file.checksum)
        return matrices

    def _packed(self, model: _native.Model) -> mmap.mmap:
        """Pack the checkpoint and cache it. If the file cannot be written, use the packed memory."""
        _native.lend(model, matrices := blank(_native.matrix_bytes(model)))
        try:
            self._pack()
        finally:
            _native.lend(model, None)
        self._require_same(self._file.checksum_of(matrices))
        return (self._mapped() if self._file.write(matrices, self._checksum) else None) or matrices

    def _require_same(self, checksum: bytes) -> None:
        """KV pages and other workers' files are named after the weights that the worker started with."""
        if self._checksum not in (b"", checksum):
            raise UnsupportedModelError("the checkpoint has changed since this worker started; restart it")
        self._checksum = checksum
