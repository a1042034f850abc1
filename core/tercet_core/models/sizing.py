"""Computes the memory and disk that a worker needs, from its settings and its models. No I/O."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from tercet_core.errors import ManifestError, UnsupportedModelError
from tercet_core.models.config import ModelConfig
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.working_memory import BufferSizes, working_bytes
from tercet_core.settings.process import WorkerSettings
from tercet_core.shape import ModelShape
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import VALUE_BYTES

MIB = 1 << 20
RUNTIME_BYTES = 150 * MIB
"""The least that is allowed for a process beside weights and KV. It is enough for the smallest models."""
DEFAULT_CONTEXTS = 2
DEFAULT_MIN_PAGES = 256
_BF16_BYTES = VALUE_BYTES["bf16"]
_BLOCK_BYTES = 4096
_ENTRY_HEAD_BYTES, _ENTRY_LAYER_BYTES = 56, 4
_INT8_BYTES = 1 + 2 / 64  # Every 64 weights have a 16-bit scale.


class ModelSize(NamedTuple):
    """The figures that memory depends on. The operator has only these, not the model's files."""

    weight_bytes: int
    """At 16 bits, like `kv_bytes_per_token`."""
    kv_bytes_per_token: int
    max_context: int
    buffers: BufferSizes | None = None
    """None if Tercet's engine cannot run it, or if a fetch Job of the first release examined it."""

    @classmethod
    def of(cls, shape: ModelShape) -> Self:
        token_bytes = shape.kv_spec.page_bytes("bf16") // PAGE_TOKENS
        return cls(shape.parameters * _BF16_BYTES, token_bytes, shape.max_context, BufferSizes.of(shape))

    def token_bytes(self, kv_format: str) -> int:
        """The bytes of one token's KV. Every format other than `f32` is taken to have 16 bits."""
        return self.kv_bytes_per_token * VALUE_BYTES["f32" if kv_format == "f32" else "bf16"] // _BF16_BYTES

    def weight_bytes_in(self, weights: str) -> int:
        """The bytes of the weights in a format of Tercet's own engine."""
        if weights == "int8":
            return math.ceil(self.weight_bytes / _BF16_BYTES * _INT8_BYTES)
        return self.weight_bytes


def size_of(config: ModelConfig) -> ModelSize | None:
    """As Tercet's engine would hold the model: widened to 16 bits, and with all KV in a sliding layer too.

    For a model that it cannot run, None if there is recurrent state, a window or quantised weights.
    """
    with suppress(UnsupportedModelError):
        return ModelSize.of(derive_shape(config))
    with suppress(UnsupportedModelError):
        model = ModelDimensions(config.fields)
        if not model.quantization and not any(layer.kv.window for layer in model.attention):
            values = sum(layer.kv.values_per_token for layer in model.attention)
            return ModelSize(model.parameters * _BF16_BYTES, values * _BF16_BYTES, model.default_context())
    return None


@dataclass(frozen=True, slots=True)
class ModelMemory:
    """One model's context, hot KV pages and weights on one worker."""

    context: int
    pages: int
    kv_bytes: int
    weight_bytes: int
    lower_pages: int = 0
    """The pages that the warm and cold tiers can hold, if no other model uses them."""


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """How a worker divides its memory among its models."""

    models: tuple[ModelMemory, ...]
    weight_bytes: int
    """The most weights that are in memory at one time."""
    total_bytes: int
    """Host memory only. A GPU back end checks the device's memory as it loads."""
    peak_bytes: int
    """The same, with all that the busiest steps may add."""


def plan_memory(settings: WorkerSettings, shapes: Sequence[ModelShape]) -> MemoryPlan:
    """Plans one worker's memory. `shapes` are those of `settings.models`, in order."""
    plans, sizes = [], [ModelSize.of(shape) for shape in shapes]
    check_sizes(settings, sizes, [shape.layers for shape in shapes])
    for model, shape, size in zip(settings.models, shapes, sizes, strict=True):
        try:
            context = shape.context(model.max_context)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"model {model.name}: {error}") from None
        page_bytes, hot = _page_bytes(settings, size), settings.hot_bytes
        pages = _default_pages(context) if hot is None else hot // len(shapes) // page_bytes
        cold_pages = settings.cold_bytes // cold_entry_bytes(page_bytes, shape.layers)
        lower = settings.warm_bytes // page_bytes + cold_pages
        weight_bytes = size.weight_bytes_in(model.weights)
        plans.append(ModelMemory(context, pages, pages * page_bytes, weight_bytes, lower))
    weights = _resident_weight_bytes(settings, sum(plan.weight_bytes for plan in plans))
    kv = sum(plan.kv_bytes for plan in plans)
    total = _host_bytes(settings, weights, kv)
    return MemoryPlan(tuple(plans), weights, total, total + _headroom(settings, sizes))


def estimate_memory(settings: WorkerSettings, sizes: Sequence[ModelSize | None]) -> int:
    """An upper bound on the peak of `plan_memory`. A model of unknown size adds nothing."""
    weights, kv = 0, settings.hot_bytes or 0
    for model, size in zip(settings.models, sizes, strict=True):
        if size:
            weights += size.weight_bytes_in(model.weights)
        if size and settings.hot_bytes is None:
            context = min(model.max_context or size.max_context, size.max_context)
            kv += _default_pages(context) * _page_bytes(settings, size)
    return _host_bytes(settings, _resident_weight_bytes(settings, weights), kv) + _headroom(settings, sizes)


def check_sizes(
    settings: WorkerSettings, sizes: Sequence[ModelSize | None], layers: Sequence[int] = ()
) -> None:
    """Refuses a cache size or `weightMemory` that is too small. `layers` refines a cold page's size."""
    models = zip(settings.models, sizes, layers or [0] * len(sizes), strict=True)
    known = [(model, size, count) for model, size, count in models if size]
    pages = [_page_bytes(settings, size) for _, size, _ in known]
    entries = [cold_entry_bytes(_page_bytes(settings, size), count) for _, size, count in known]
    weights = [size.weight_bytes_in(model.weights) for model, size, _ in known]
    for fault, given, needs in (
        ("kvCache.hot.size cannot hold a page", settings.hot_bytes, [len(sizes) * page for page in pages]),
        ("kvCache.warm.size cannot hold a page", settings.warm_bytes or None, pages),
        ("kvCache.cold.size cannot hold a page", settings.cold_bytes or None, entries),
        ("weightMemory cannot hold the weights", settings.weight_bytes, weights),
    ):
        if given is not None and given < (least := max(needs, default=0)):
            raise ManifestError(
                f"spec.{settings.role}.{fault} of {known[needs.index(least)][0].name}; "
                f"set it to {math.ceil(least / 1024)}Ki or more"
            )


def disk_bytes(file_bytes: int) -> int:
    """The bytes that a file counts against the cold tier's size: whole blocks."""
    return max(1, math.ceil(file_bytes / _BLOCK_BYTES)) * _BLOCK_BYTES


def cold_entry_bytes(page_bytes: int, layers: int) -> int:
    """The bytes that one page counts against the cold tier's size."""
    return disk_bytes(_ENTRY_HEAD_BYTES + layers * _ENTRY_LAYER_BYTES + page_bytes)


def _resident_weight_bytes(settings: WorkerSettings, weight_bytes: int) -> int:
    return min(weight_bytes, settings.weight_bytes or weight_bytes)


def _host_bytes(settings: WorkerSettings, weight_bytes: int, kv_bytes: int) -> int:
    if settings.backend == "torch-cuda":  # Its weights and hot KV are on the device.
        return 4096 * MIB + settings.warm_bytes
    if settings.backend == "torch":  # Its matrices are f32.
        return 768 * MIB + 2 * weight_bytes + kv_bytes + settings.warm_bytes
    return RUNTIME_BYTES + weight_bytes + kv_bytes + settings.warm_bytes


def _headroom(settings: WorkerSettings, sizes: Sequence[ModelSize | None]) -> int:
    """How far the working memory of a worker on `fused` may exceed `RUNTIME_BYTES`."""
    if settings.backend != "fused":
        return 0
    weights = sorted(
        it.weight_bytes_in(m.weights) for m, it in zip(settings.models, sizes, strict=True) if it
    )
    resident = sum(total <= (settings.weight_bytes or total) for total in accumulate(weights))
    buffers = [size.buffers for size in sizes if size and size.buffers]
    return max(0, working_bytes(settings, buffers, resident) - RUNTIME_BYTES)


def _default_pages(context: int) -> int:
    return max(DEFAULT_CONTEXTS * math.ceil(context / PAGE_TOKENS), DEFAULT_MIN_PAGES)


def _page_bytes(settings: WorkerSettings, size: ModelSize) -> int:
    return size.token_bytes(settings.kv_format) * PAGE_TOKENS
