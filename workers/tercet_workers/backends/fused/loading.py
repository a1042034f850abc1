"""Chooses the instruction set and streams a checkpoint into packed weights, a small piece at a time."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tercet_core.errors import NotEnoughMemoryError, TercetError, UnsupportedModelError
from tercet_core.models.sizing import ModelSize
from tercet_core.shape import Experts, ModelShape
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.architecture import inverse_frequencies
from tercet_workers.backends.base import Backend, BackendConfig
from tercet_workers.backends.checkpoint import CheckpointWeight, read_checkpoint
from tercet_workers.backends.fused import _native
from tercet_workers.backends.fused.backend import FusedBackend, SwappingBackend

_LOADING_THREADS = 8
_NO_EXPERTS = Experts(count=0, chosen=0, size=0)


def load(config: BackendConfig) -> Backend:
    if config.kv_format not in ("auto", FusedBackend.kv_format):
        raise TercetError(
            f"kvCache.format is {config.kv_format}, but the fused back end holds only bf16; "
            "leave it out, or choose the accelerator cpu-torch"
        )
    if config.weight_format not in ("bf16", "int8"):
        raise TercetError(f"weights is {config.weight_format}, but the fused back end holds bf16 or int8")
    isa = _instruction_set()
    weights = read_checkpoint(config.weight_files, config.shape)
    model = _allocate(config, isa)
    _native.store_vector(model, "inv_freq", 0, inverse_frequencies(config.shape))
    _store_vectors(model, [it for it in weights if len(it.tensor.shape) == 1], config.shape)
    pack = partial(
        _store_matrices, model, [it for it in weights if len(it.tensor.shape) == 2], config.threads
    )
    if config.swapping:
        return SwappingBackend(model, config, isa, pack)
    pack()
    return FusedBackend(model, config, isa)


def _instruction_set() -> str:
    available = _native.instruction_sets()
    isa = os.environ.get("TERCET_ISA") or available[0]
    if isa not in available:
        raise TercetError(f"TERCET_ISA is {isa!r}, but this CPU can run only {', '.join(available)}")
    return isa


def _allocate(config: BackendConfig, isa: str) -> _native.Model:
    shape, experts = config.shape, config.shape.experts or _NO_EXPERTS
    try:
        return _native.create(
            isa=isa,
            layers=shape.layers,
            hidden=shape.hidden_size,
            mlp=shape.mlp_size,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            vocabulary=shape.vocabulary_size,
            context=config.max_context,
            pages=config.pages,
            threads=config.threads,
            tied=shape.tied_embeddings,
            qk_norm=shape.qk_norm,
            epsilon=shape.norm_epsilon,
            int8=config.weight_format == "int8",
            lent=config.swapping is not None,  # The matrices will be in a mapped file, so C allocates none.
            kinds=bytes(_kind_of(shape, layer) for layer in range(shape.layers)),
            window=min(shape.sliding_window or config.max_context, config.max_context),
            embedding_scale=shape.embedding_multiplier,
            score_scale=shape.attention_multiplier or float(1 / np.sqrt(np.float32(shape.head_size))),
            rope_scale=shape.rope_factor,
            residual_scale=shape.residual_multiplier,
            experts=experts.count,
            experts_per_token=experts.chosen,
            expert_mlp=experts.size,
            renormalize=experts.normalised,
        )
    except ValueError as error:
        raise UnsupportedModelError(f"the fused back end cannot run this: {error}") from None
    except (MemoryError, OverflowError):
        weights = ModelSize.of(shape).weight_bytes_in(config.weight_format)
        kv = 2 * config.pages * PAGE_TOKENS * shape.kv_values_per_token
        raise NotEnoughMemoryError(
            f"cannot allocate {weights >> 20:,} MiB of weights, {kv >> 20:,} MiB of KV cache and "
            f"{config.threads} threads; use a smaller kvCache.hot.size, maxContext or model"
        ) from None


def _kind_of(shape: ModelShape, layer: int) -> int:
    return (
        (_native.NO_ROPE if layer in shape.layers_without_rope else 0)
        | (_native.SPARSE if shape.experts_of(layer) else 0)
        | (_native.SLIDING if shape.window_of(layer) else 0)
    )


def _store_vectors(model: _native.Model, weights: list[CheckpointWeight], shape: ModelShape) -> None:
    for weight in weights:
        vector = weight.tensor.floats()
        if weight.module == "norm":  # Only the output matrix follows it, so this divides the logits.
            vector /= shape.logits_divisor
        _native.store_vector(model, weight.module, weight.layer or 0, vector)


def _store_matrices(model: _native.Model, weights: list[CheckpointWeight], threads: int) -> None:
    with ThreadPoolExecutor(min(threads, _LOADING_THREADS)) as pool:
        list(pool.map(partial(_store_matrix, model), weights))


def _store_matrix(model: _native.Model, weight: CheckpointWeight) -> None:
    for first, rows in weight.tensor.bf16_rows():
        _native.store_rows(model, weight.module, weight.layer or 0, first, rows, weight.expert or 0)
