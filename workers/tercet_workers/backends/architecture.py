"""The model architecture that the built-in back ends run: its tensors and its RoPE frequencies.

It is a decoder like Llama's, with the variations that `ModelShape` has fields for.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet_core.shape import Experts, LatentAttention, LinearScaling, Llama3Scaling, ModelShape, YarnScaling

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class ExpectedTensor(NamedTuple):
    """A tensor that a shape implies. A matrix is [output][input]."""

    name: str
    """As in DeepSeek's and Qwen's checkpoints. `checkpoint_layouts` translates those of other families."""
    dimensions: tuple[int, ...]
    module: str
    """Such as `q_proj`, `router` or `shared_up_proj`. A matrix and its bias have the same."""
    layer: int | None = None
    expert: int | None = None


def expected_tensors(shape: ModelShape) -> Iterator[ExpectedTensor]:
    """The embedding comes first."""
    hidden = shape.hidden_size
    yield _weight("model.embed_tokens", shape.vocabulary_size, hidden)
    for layer in range(shape.layers):
        for tensor in _layer(shape, shape.experts_of(layer)):
            yield tensor._replace(name=f"model.layers.{layer}.{tensor.name}", layer=layer)
    yield _weight("model.norm", hidden)
    if not shape.tied_embeddings:
        yield _weight("lm_head", shape.vocabulary_size, hidden)


def _layer(shape: ModelShape, experts: Experts | None) -> Iterator[ExpectedTensor]:
    hidden = shape.hidden_size
    yield _weight("input_layernorm", hidden)
    yield from _latent_attention(shape, shape.latent) if shape.latent else _attention(shape)
    yield _weight("post_attention_layernorm", hidden)
    yield from _experts(experts, hidden) if experts else _mlp("mlp", shape.mlp_size, hidden)


def _attention(shape: ModelShape) -> Iterator[ExpectedTensor]:
    hidden, queries, kv = shape.hidden_size, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    for part, outputs in (("q", queries), ("k", kv), ("v", kv)):
        yield from _linear(f"self_attn.{part}_proj", outputs, hidden, bias=shape.qkv_bias)
        if shape.qk_norm and part != "v":
            yield _weight(f"self_attn.{part}_norm", shape.head_size)
    if shape.attention_sinks:
        yield ExpectedTensor("self_attn.sinks", (shape.heads,), "sinks")
    yield from _linear("self_attn.o_proj", hidden, queries, bias=shape.attention_output_bias)


def _latent_attention(shape: ModelShape, latent: LatentAttention) -> Iterator[ExpectedTensor]:
    hidden, queries = shape.hidden_size, shape.heads * shape.head_size
    if latent.query_rank:
        yield _weight("self_attn.q_a_proj", latent.query_rank, hidden)
        yield _weight("self_attn.q_a_layernorm", latent.query_rank)
        yield _weight("self_attn.q_b_proj", queries, latent.query_rank)
    else:
        yield _weight("self_attn.q_proj", queries, hidden)
    expanded = shape.heads * (shape.head_size - latent.rotary_size + latent.value_size)
    yield _weight("self_attn.kv_a_proj_with_mqa", latent.rank + latent.rotary_size, hidden)
    yield _weight("self_attn.kv_a_layernorm", latent.rank)
    yield _weight("self_attn.kv_b_proj", expanded, latent.rank)
    yield _weight("self_attn.o_proj", hidden, shape.heads * latent.value_size)


def _experts(experts: Experts, hidden: int) -> Iterator[ExpectedTensor]:
    for tensor in _linear("mlp.gate", experts.count, hidden, bias=experts.bias):
        yield tensor._replace(module="router")
    if experts.grouped_routing:
        yield ExpectedTensor("mlp.gate.e_score_correction_bias", (experts.count,), "choice_bias")
    for expert in range(experts.count):
        for tensor in _mlp(f"mlp.experts.{expert}", experts.size, hidden, bias=experts.bias):
            yield tensor._replace(expert=expert)
    if experts.shared_size:
        for tensor in _mlp("mlp.shared_experts", experts.shared_size, hidden):
            yield tensor._replace(module=f"shared_{tensor.module}")


def _mlp(path: str, size: int, hidden: int, *, bias: bool = False) -> Iterator[ExpectedTensor]:
    yield from _linear(f"{path}.gate_proj", size, hidden, bias=bias)
    yield from _linear(f"{path}.up_proj", size, hidden, bias=bias)
    yield from _linear(f"{path}.down_proj", hidden, size, bias=bias)


def _linear(path: str, outputs: int, inputs: int, *, bias: bool) -> Iterator[ExpectedTensor]:
    yield (matrix := _weight(path, outputs, inputs))
    if bias:
        yield ExpectedTensor(f"{path}.bias", (outputs,), matrix.module)


def _weight(path: str, *dimensions: int) -> ExpectedTensor:
    return ExpectedTensor(f"{path}.weight", dimensions, path.rpartition(".")[2])


def inverse_frequencies(shape: ModelShape) -> NDArray[np.float32]:
    """Radians per position for each pair of dimensions `(d, d + rotary_size / 2)`.

    The cosines and sines of the angles are to be multiplied by `shape.rope_factor`. The powers are taken in
    64 bits, since those in 32 differ between CPUs.
    """
    exponents = np.arange(0, shape.rotary_size, 2, dtype=np.float32) / np.float32(shape.rotary_size)
    frequencies = 1 / (shape.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    # Pairs that turned often within the original context keep their speed, and slow ones are stretched.
    match scaling := shape.rope_scaling:
        case None:
            return frequencies.astype(np.float32)
        case LinearScaling():
            kept = np.zeros_like(frequencies)
        case Llama3Scaling():
            turns = frequencies * (scaling.original_context / (2 * np.pi))
            band = scaling.high_freq_factor - scaling.low_freq_factor
            kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        case YarnScaling():
            first, last = _yarn_band(shape, scaling)
            pairs = np.arange(len(frequencies), dtype=np.float32)
            kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / scaling.factor), np.float32)


def _yarn_band(shape: ModelShape, scaling: YarnScaling) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times within the original context."""
    first, last = (
        shape.rotary_size / 2 * math.log(scaling.original_context / (2 * math.pi * turns), shape.rope_theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, shape.rotary_size - 1)
