"""The `Backend` interface over the C module. Rows are only packed here: `c/rows.c` checks them."""

from __future__ import annotations

import mmap
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, starmap
from typing import cast

from tercet_core.errors import UnsupportedModelError
from tercet_proto.keys import digest
from tercet_workers.backends.base import BackendConfig, NumberFormat, Row, Sampled, Sampling, Swapping
from tercet_workers.backends.fused import _native
from tercet_workers.backends.packed import PackedFile, blank

_MOST = 2**31 - 1


class FusedBackend:
    """The CPU back end, whose steps run in C."""

    kv_format: NumberFormat = "bf16"
    folds = True
    max_step_tokens = _native.MAX_STEP_TOKENS
    max_step_samples = _native.MAX_STEP_SAMPLES

    def __init__(self, model: _native.Model, config: BackendConfig, isa: str) -> None:
        threads = "1 thread" if config.threads == 1 else f"{config.threads} threads"
        quantised = ", int8 weights" if config.weight_format == "int8" else ""
        self.description = f"fused ({isa}, {threads}{quantised})"
        self.weight_format = config.weight_format
        self._model: _native.Model | None = model
        self._layers = range(config.shape.layers)
        # While a step has run only some of its layers: the next layer, and the rows' extents.
        self._unfinished: tuple[int, list[tuple[int, int]]] | None = None

    def run(self, rows: Sequence[Row], layers: range | None = None) -> list[list[Sampled]]:
        layers = self._layers if layers is None else layers
        if layers.step != 1:
            raise ValueError(f"layers must be consecutive, not {layers}")
        if layers.start and self._unfinished != (layers.start, _extents(rows)):
            raise ValueError(f"these rows have not just run the layers before {layers.start}")
        if len(layers) > 1 and any(row.folded for row in rows):
            raise ValueError("a row with folded pages runs one layer at a time")
        try:
            results = _native.run(self._open(), tuple(map(_pack_row, rows)), layers.start, layers.stop)
        except OverflowError as error:
            raise ValueError(f"a row holds a number that is out of range: {error}") from None
        self._unfinished = None if layers.stop == self._layers.stop else (layers.stop, _extents(rows))
        samples = starmap(Sampled, results)
        return [list(islice(samples, row.samples)) for row in rows]

    def export_page(self, page: int) -> bytes:
        return _native.export_page(self._open(), page)

    def import_page(self, page: int, data: bytes | bytearray | memoryview) -> None:
        _native.import_page(self._open(), page, data)

    def rest(self) -> None:
        self._unfinished = None
        _native.release_buffers(self._open())

    def close(self) -> None:
        """Calls still running in other threads finish, and the last of them frees the model."""
        self._model = None

    def _open(self) -> _native.Model:
        if (model := self._model) is None:
            raise RuntimeError("the back end is closed")
        return model


class SwappingBackend(FusedBackend):
    """A `FusedBackend` whose matrices can leave memory. Steps read the mapped file without a copy."""

    def __init__(
        self, model: _native.Model, config: BackendConfig, isa: str, pack: Callable[[], None]
    ) -> None:
        """`pack` stores the checkpoint's matrices in the model."""
        super().__init__(model, config, isa)
        swapping = cast(Swapping, config.swapping)
        key = digest(f"fused {_native.LAYOUT_VERSION} {isa} {config.weight_format}".encode(), swapping.digest)
        self._file = PackedFile(swapping.folder, key, _native.matrix_bytes(model), swapping.report)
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


def _extents(rows: Sequence[Row]) -> list[tuple[int, int]]:
    return [(row.start, row.end) for row in rows]


def _pack_row(row: Row) -> tuple[object, ...]:
    sampling = row.sampling
    penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return (
        row.start,
        row.end,
        row.samples,
        row.prompt_length,
        row.folded,
        _integers(row.tokens[row.start : row.end]),
        _integers(row.tokens[: row.end]) if penalised and row.samples else b"",
        _integers(row.pages),
        _pack_sampling(sampling),
        tuple(mask if mask is None else bytes(mask) for mask in row.masks) if row.masks else (),
    )


def _pack_sampling(sampling: Sampling) -> tuple[object, ...]:
    bias, top_logprobs = sampling.logit_bias, sampling.top_logprobs
    if top_logprobs is not None and top_logprobs < 0:
        raise ValueError("top_logprobs must not be negative")
    return (
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
        min(sampling.top_k, _MOST),
        -1 if top_logprobs is None else min(top_logprobs, _MOST),
        sampling.seed,
        sampling.choice,
        _integers(bias) if bias else b"",
        array("f", bias.values()).tobytes() if bias else b"",
    )


def _integers(values: Iterable[int]) -> bytes:
    return array("i", values).tobytes()
