"""A model's dimensions, read from its Hugging Face `config.json`.

Whatever would change the mathematics and is not implemented is refused by name, so that a model either
gives right answers or does not load.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet_core.errors import UnsupportedModelError

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_DEFAULT_WINDOW = 4096  # What transformers assumes when a family with sliding windows names none.


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True, slots=True)
class ModelShape:
    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    max_context: int
    norm_epsilon: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    tied_embeddings: bool
    qkv_bias: bool
    qk_norm: bool
    """Queries and keys get an RMS norm per head, before RoPE."""
    sliding_window: int | None
    """Windows are not implemented, but a context that fits in the window does not need them."""

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size

    @property
    def parameters(self) -> int:
        """Those in matrices; norms and biases add well under 0.1%."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        embeddings = self.vocabulary_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.mlp_size) + embeddings)

    def context(self, wanted: int | None) -> int:
        """The context to serve, given the manifest's `maxContext`."""
        context = wanted or self.max_context
        if context > self.max_context:
            raise UnsupportedModelError(
                f"maxContext is {context}, but the model's max_position_embeddings is {self.max_context}"
            )
        if self.sliding_window is not None and context > self.sliding_window:
            raise UnsupportedModelError(
                f"sliding_window attention is not supported; set maxContext to {self.sliding_window} or less"
            )
        return context


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UnsupportedModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UnsupportedModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UnsupportedModelError(f"{path} does not hold a JSON object")
    return value


def read_shape(folder: Path) -> ModelShape:
    return parse_shape(read_json(folder / "config.json"))


def parse_shape(config: Mapping[str, Any]) -> ModelShape:
    family = _family(config)
    _refuse_features(config, family)
    hidden_size, heads = count_in(config, "hidden_size"), count_in(config, "num_attention_heads")
    kv_heads = count_in(config, "num_key_value_heads", heads)
    head_size = count_in(config, "head_dim", 128 if family == "qwen3" else hidden_size // heads)
    if heads % kv_heads:
        raise UnsupportedModelError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads")
    if head_size % 2:
        raise UnsupportedModelError(f"head_dim ({head_size}) must be even")
    rope_theta, rope_scaling = _rope(config)
    return ModelShape(
        family=family,
        layers=count_in(config, "num_hidden_layers"),
        hidden_size=hidden_size,
        mlp_size=count_in(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary_size=count_in(config, "vocab_size"),
        max_context=count_in(config, "max_position_embeddings"),
        norm_epsilon=_number(config, "rms_norm_eps", 1e-6),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        sliding_window=_sliding_window(config, family),
    )


def _family(config: Mapping[str, Any]) -> str:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise UnsupportedModelError(f"model_type {family!r} is not supported; use {', '.join(FAMILIES)}")
    architectures = config.get("architectures") or [FAMILIES[family]]
    if architectures != [FAMILIES[family]]:
        raise UnsupportedModelError(f"architectures {architectures} is not supported; use {FAMILIES[family]}")
    return family


def _refuse_features(config: Mapping[str, Any], family: str) -> None:
    supported: dict[str, tuple[object, ...]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False, True) if family == "qwen2" else (False,),
        "mlp_bias": (False,),
        "quantization_config": (),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "dual_chunk_attention_config": (),
        "is_causal": (True,),
        "tie_word_embeddings": (False, True),
    }
    for key, values in supported.items():
        value = config.get(key)
        if value is not None and value not in values:
            shown = "" if isinstance(value, dict) else f" {value!r}"
            raise UnsupportedModelError(f"{key}{shown} in config.json is not supported")


def _rope(config: Mapping[str, Any]) -> tuple[float, Llama3Scaling | None]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 joins them as `rope_parameters`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedModelError("rope_parameters must be one set of parameters for all layers")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise UnsupportedModelError("partial_rotary_factor in config.json is not supported")
    theta = _number(rope, "rope_theta", _number(config, "rope_theta", 10_000.0))
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return theta, None
    if kind != "llama3":
        raise UnsupportedModelError(f"rope_type {kind!r} is not supported; use default or llama3")
    scaling = Llama3Scaling(
        factor=_number(rope, "factor"),
        low_freq_factor=_number(rope, "low_freq_factor"),
        high_freq_factor=_number(rope, "high_freq_factor"),
        original_context=count_in(rope, "original_max_position_embeddings"),
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise UnsupportedModelError("high_freq_factor in config.json must be above low_freq_factor")
    return theta, scaling


def _sliding_window(config: Mapping[str, Any], family: str) -> int | None:
    used = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    if not used or config.get("sliding_window", _DEFAULT_WINDOW) is None:
        return None
    return count_in(config, "sliding_window", _DEFAULT_WINDOW)


def _number(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
        raise UnsupportedModelError(f"{key} in config.json must be a positive number, not {value!r}")
    return float(value)


def count_in(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = _number(config, key, default)
    if not value.is_integer() or value >= 2**31:
        raise UnsupportedModelError(f"{key} in config.json must be a whole number below 2^31, not {value}")
    return int(value)
