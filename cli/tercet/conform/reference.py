"""The model in plain f32 numpy, with which a worker's pages and answers are compared."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import weight_files
from tercet_core.shape import Llama3Scaling
from tercet_workers.backends.checkpoint import read_checkpoint
from tercet_workers.backends.tensors import CheckpointTensor

Floats = NDArray[np.float32]


class ReferenceOutput(NamedTuple):
    """The KV and log probabilities of one forward pass."""

    kv: Floats
    """[layer][key, value][KV head][token][dimension]"""
    logprobs: Floats
    """[position][token], for the last positions."""


class ReferenceModel:
    """A forward pass that shares no arithmetic with any back end.

    Weights are read a layer at a time, so a large model needs little memory.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shape = read_shape(folder)
        if missing := sorted(self.shape.features - {"sliding windows"}):
            raise UnsupportedModelError(f"the reference model lacks {', '.join(missing)}")
        self._tensors: dict[int | None, dict[str, CheckpointTensor]] = {}
        for weight in read_checkpoint(weight_files(folder), self.shape):
            name = weight.module + (".bias" if weight.tensor.name.endswith(".bias") else "")
            self._tensors.setdefault(weight.layer, {})[name] = weight.tensor

    def run(self, tokens: Sequence[int], last: int) -> ReferenceOutput:
        outer = self._tensors[None]
        hidden = outer["embed_tokens"].floats()[list(tokens)]  # [token][hidden]
        kv = []
        for layer in range(self.shape.layers):
            weights = {name: tensor.floats() for name, tensor in self._tensors[layer].items()}
            queries, keys, values = self._project(self._norm(hidden, weights["input_layernorm"]), weights)
            kv.append((keys, values))
            hidden = hidden + _attend(queries, keys, values) @ weights["o_proj"].T
            hidden = hidden + _mlp(self._norm(hidden, weights["post_attention_layernorm"]), weights)
        output = outer.get("lm_head", outer["embed_tokens"]).floats()
        scores = self._norm(hidden[-last:], outer["norm"].floats()) @ output.T
        return ReferenceOutput(np.array(kv), _log_softmax(scores))

    def rotate(self, heads: Floats, positions: NDArray[np.int64]) -> Floats:
        """RoPE on [...][token][dimension]. Negative positions undo it."""
        angles = np.outer(positions, self._frequencies())
        cos, sin = np.cos(angles), np.sin(angles)
        low, high = np.split(heads, 2, axis=-1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(np.float32)

    def _frequencies(self) -> NDArray[np.float64]:
        size, scaling = self.shape.head_size, self.shape.rope_scaling
        frequencies: NDArray[np.float64] = np.power(self.shape.rope_theta, -np.arange(0, size, 2) / size)
        if isinstance(scaling, Llama3Scaling):
            turns = scaling.original_context * frequencies / (2 * np.pi)
            band = [scaling.low_freq_factor, scaling.high_freq_factor]
            frequencies *= np.interp(turns, band, [1 / scaling.factor, 1])
        return frequencies

    def _project(self, hidden: Floats, weights: dict[str, Floats]) -> list[Floats]:
        """Queries, keys and values, each [head][token][dimension]."""
        parts = []
        for part in "qkv":
            flat = hidden @ weights[f"{part}_proj"].T + weights.get(f"{part}_proj.bias", 0)
            heads = flat.reshape(len(hidden), -1, self.shape.head_size).swapaxes(0, 1)
            if f"{part}_norm" in weights:
                heads = self._norm(heads, weights[f"{part}_norm"])
            parts.append(heads if part == "v" else self.rotate(heads, np.arange(len(hidden))))
        return parts

    def _norm(self, values: Floats, weight: Floats) -> Floats:
        size: Floats = np.sqrt(np.square(values).mean(-1, keepdims=True) + self.shape.norm_epsilon)
        return values / size * weight


def _attend(queries: Floats, keys: Floats, values: Floats) -> Floats:
    heads, tokens, size = queries.shape
    keys, values = (np.repeat(part, heads // len(part), axis=0) for part in (keys, values))
    scores = queries @ keys.swapaxes(1, 2) * np.float32(size**-0.5)
    scores[:, ~np.tri(tokens, dtype=bool)] = -np.inf
    mixed: Floats = np.exp(_log_softmax(scores)) @ values
    return mixed.swapaxes(0, 1).reshape(tokens, -1)


def _mlp(hidden: Floats, weights: dict[str, Floats]) -> Floats:
    gate = hidden @ weights["gate_proj"].T
    silu: Floats = gate * (1 + np.tanh(gate / 2)) / 2
    return (silu * (hidden @ weights["up_proj"].T)) @ weights["down_proj"].T


def _log_softmax(scores: Floats) -> Floats:
    shifted = scores - scores.max(-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result
