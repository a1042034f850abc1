"""A checkpoint's weights on a device, with the matrices that share an input joined."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tercet_core.shape import ModelShape
from tercet_workers.backends.checkpoint import CheckpointWeight


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """The weights of one decoder layer."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    qk_norm: Tensor | None
    """The queries' weights, then the keys'."""
    attention_output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True, slots=True)
class DecoderWeights:
    """The weights of a whole model."""

    embedding: Tensor
    layers: list[LayerWeights]
    norm: Tensor
    output: Tensor


def load_weights(
    weights: Sequence[CheckpointWeight], shape: ModelShape, dtype: torch.dtype, device: torch.device
) -> DecoderWeights:
    """Matrices are rounded to bf16 whatever `dtype` is, as the model's fingerprint says that they are."""
    stored = {(weight.layer, weight.module, len(weight.tensor.shape)): weight.tensor for weight in weights}

    def vector(layer: int | None, *modules: str) -> Tensor:
        parts = [stored[layer, module, 1].floats() for module in modules]
        return torch.from_numpy(np.concatenate(parts)).to(device)

    def matrix(layer: int | None, *modules: str) -> Tensor:
        parts = [stored[layer, module, 2] for module in modules]
        heights = [part.shape[0] for part in parts]
        joined = torch.empty((sum(heights), parts[0].shape[1]), dtype=dtype, device=device)
        for part, target in zip(parts, torch.split(joined, heights), strict=True):
            for first, rows in part.bf16_rows():
                target[first : first + len(rows)] = torch.from_numpy(rows).view(torch.bfloat16)
        return joined

    qkv = ("q_proj", "k_proj", "v_proj")
    layers = [
        LayerWeights(
            attention_norm=vector(layer, "input_layernorm"),
            qkv=matrix(layer, *qkv),
            qkv_bias=vector(layer, *qkv).to(dtype) if shape.qkv_bias else None,
            qk_norm=vector(layer, "q_norm", "k_norm") if shape.qk_norm else None,
            attention_output=matrix(layer, "o_proj"),
            mlp_norm=vector(layer, "post_attention_layernorm"),
            gate_up=matrix(layer, "gate_proj", "up_proj"),
            down=matrix(layer, "down_proj"),
        )
        for layer in range(shape.layers)
    ]
    embedding = matrix(None, "embed_tokens")
    output = embedding if shape.tied_embeddings else matrix(None, "lm_head")
    return DecoderWeights(embedding, layers, vector(None, "norm"), output)
