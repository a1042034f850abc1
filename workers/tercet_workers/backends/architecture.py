"""The model architecture that the built-in back ends run: its tensors and its RoPE frequencies.

It is a dense decoder like Llama's, with the variations that `ModelShape` has fields for.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tercet_core.shape import ModelShape

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def expected_tensors(shape: ModelShape) -> Iterator[tuple[str, int | None, tuple[int, ...]]]:
    """Each tensor's name, layer and dimensions, the embedding first."""
    yield EMBEDDING, None, (shape.vocabulary_size, shape.hidden_size)
    for layer in range(shape.layers):
        for name, dimensions in _layer_tensors(shape).items():
            yield f"model.layers.{layer}.{name}", layer, dimensions
    yield "model.norm.weight", None, (shape.hidden_size,)
    if not shape.tied_embeddings:
        yield OUTPUT, None, (shape.vocabulary_size, shape.hidden_size)


def _layer_tensors(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    hidden, queries, kv = shape.hidden_size, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    tensors: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (shape.mlp_size, hidden),
        "mlp.up_proj.weight": (shape.mlp_size, hidden),
        "mlp.down_proj.weight": (hidden, shape.mlp_size),
    }
    for part, outputs in (("q", queries), ("k", kv), ("v", kv)):
        tensors[f"self_attn.{part}_proj.weight"] = (outputs, hidden)
        if shape.qkv_bias:
            tensors[f"self_attn.{part}_proj.bias"] = (outputs,)
        if shape.qk_norm and part != "v":
            tensors[f"self_attn.{part}_norm.weight"] = (shape.head_size,)
    return tensors


def inverse_frequencies(shape: ModelShape) -> NDArray[np.float32]:
    """Radians per position for each pair of dimensions `(d, d + head_size / 2)`.

    The powers are taken in 64 bits, since those in 32 differ between CPUs.
    """
    exponents = np.arange(0, shape.head_size, 2, dtype=np.float32) / np.float32(shape.head_size)
    frequencies = 1 / (shape.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if (scaling := shape.rope_scaling) is not None:
        # Pairs that turned often within the original context keep their speed, and slow ones are stretched.
        turns = frequencies * (scaling.original_context / (2 * np.pi))
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)
