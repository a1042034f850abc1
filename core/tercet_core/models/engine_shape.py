"""Derives the `ModelShape` that Tercet's own engine runs from a `ModelConfig`.

A feature that would change the arithmetic and is not implemented is refused by name, so that a model either
gives right answers or does not load.
"""

from pathlib import Path

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.architectures import ARCHITECTURES
from tercet_core.models.config import ModelConfig
from tercet_core.shape import Llama3Scaling, ModelShape

_DEFAULT_WINDOW = 4096  # The default in transformers.


def read_shape(folder: Path) -> ModelShape:
    return derive_shape(ModelConfig.read(folder))


def derive_shape(config: ModelConfig) -> ModelShape:
    """Raises UnsupportedModelError if Tercet's own engine cannot run the model."""
    config = ModelConfig({**config.fields, "text_config": None})  # These architectures read top-level keys.
    family = _supported_model_type(config)
    _refuse_unsupported_features(config)
    kv = config.grouped_attention().kv_spec.by_layer[0]
    if config.heads % kv.heads:
        raise UnsupportedModelError(f"num_key_value_heads ({kv.heads}) must divide num_attention_heads")
    if kv.key_size % 2:
        raise UnsupportedModelError(f"head_dim ({kv.key_size}) must be even")
    rope_theta, rope_scaling = _rope(config)
    return ModelShape(
        family=family,
        layers=config.layers,
        hidden_size=config.hidden_size,
        mlp_size=config.count("intermediate_size"),
        heads=config.heads,
        kv_heads=kv.heads,
        head_size=kv.key_size,
        vocabulary_size=config.vocabulary_size,
        max_context=config.max_context(),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied_embeddings=config.tied_embeddings,
        qkv_bias=config.architecture.qkv_bias,
        qk_norm=config.architecture.qk_norm,
        sliding_window=_sliding_window(config),
    )


def _supported_model_type(config: ModelConfig) -> str:
    supported = {key: it.transformers_class for key, it in ARCHITECTURES.items() if it.transformers_class}
    name = config.fields.get("model_type")
    if not isinstance(name, str) or name not in supported:
        raise UnsupportedModelError(f"model_type {name!r} is not supported; use {', '.join(supported)}")
    classes = config.fields.get("architectures") or [supported[name]]
    if classes != [supported[name]]:
        raise UnsupportedModelError(f"architectures {classes} is not supported; use {supported[name]}")
    return name


def _refuse_unsupported_features(config: ModelConfig) -> None:
    supported: dict[str, tuple[object, ...]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False, config.architecture.qkv_bias),
        "mlp_bias": (False,),
        "quantization_config": (),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "dual_chunk_attention_config": (),
        "kv_lora_rank": (0,),
        "is_causal": (True,),
        "tie_word_embeddings": (False, True),
    }
    for key, values in supported.items():
        value = config.fields.get(key)
        if value is not None and value not in values:
            shown = "" if isinstance(value, dict) else f" {value!r}"
            raise UnsupportedModelError(f"{key}{shown} in config.json is not supported")


def _rope(config: ModelConfig) -> tuple[float, Llama3Scaling | None]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 joins them as `rope_parameters`."""
    fields = config.fields.get("rope_scaling") or config.fields.get("rope_parameters") or {}
    if not isinstance(fields, dict) or any(isinstance(value, dict) for value in fields.values()):
        raise UnsupportedModelError("rope_parameters must be one set of parameters for all layers")
    if fields.get("partial_rotary_factor") not in (None, 1):
        raise UnsupportedModelError("partial_rotary_factor in config.json is not supported")
    rope = ModelConfig(fields)
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    kind = fields.get("rope_type") or fields.get("type") or "default"
    if kind == "default":
        return theta, None
    if kind != "llama3":
        raise UnsupportedModelError(f"rope_type {kind!r} is not supported; use default or llama3")
    scaling = Llama3Scaling(
        factor=rope.number("factor"),
        low_freq_factor=rope.number("low_freq_factor"),
        high_freq_factor=rope.number("high_freq_factor"),
        original_context=rope.count("original_max_position_embeddings"),
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise UnsupportedModelError("high_freq_factor in config.json must be above low_freq_factor")
    return theta, scaling


def _sliding_window(config: ModelConfig) -> int | None:
    rule, fields = config.architecture.sliding_window, config.fields
    applies = rule == "always" or (rule == "if_enabled" and fields.get("use_sliding_window"))
    if not applies or fields.get("sliding_window", _DEFAULT_WINDOW) is None:
        return None
    return config.count("sliding_window", _DEFAULT_WINDOW)
