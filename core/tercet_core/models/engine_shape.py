"""Derives the `ModelShape` that Tercet's own engine runs from a `ModelConfig`.

A feature that would change the arithmetic and is not implemented is refused by name, so that a model either
gives right answers or does not load.
"""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.architectures import ARCHITECTURES
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_experts import derive_experts
from tercet_core.models.engine_keys import flag, per_layer, whole_number
from tercet_core.models.engine_rope import derive_rope, latent_score_factor
from tercet_core.shape import Fp8Weights, LatentAttention, ModelShape

_DEFAULT_WINDOW = 4096  # The default in transformers, as is the next.
_DEFAULT_WINDOW_LAYERS = 28


def read_shape(folder: Path) -> ModelShape:
    return derive_shape(ModelConfig.read(folder))


def derive_shape(config: ModelConfig) -> ModelShape:
    """Raises UnsupportedModelError if Tercet's own engine cannot run the model."""
    if not config.architecture.transformers_class:
        config.refuse_recurrent()
    config = ModelConfig({**config.fields, "text_config": None})  # These architectures read top-level keys.
    family = _supported_model_type(config)
    architecture = config.architecture
    # In transformers, null RoPE parameters are the architecture's, while most other nulls turn something off.
    stated = {key: it for key, it in config.fields.items() if it is not None or key != "rope_parameters"}
    config = ModelConfig({**architecture.defaults, **stated})
    _refuse_unsupported_features(config)
    latent = _latent_attention(config) if architecture.latent_attention else None
    kv_heads, head_size = _heads(config, latent)
    rope_theta, rope_scaling = derive_rope(config)
    without_rope = _layers_without_rope(config)
    window, without_window = _sliding_window(config, without_rope)
    shape = ModelShape(
        family=family,
        layers=config.layers,
        hidden_size=config.hidden_size,
        mlp_size=config.count("intermediate_size"),
        heads=config.heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary_size=config.vocabulary_size,
        max_context=config.max_context(),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied_embeddings=config.tied_embeddings,
        qkv_bias=architecture.qkv_bias,
        qk_norm=architecture.qk_norm,
        sliding_window=window,
        layers_without_window=without_window,
        layers_without_rope=without_rope,
        attention_multiplier=head_size**-0.5 * latent_score_factor(config) if latent else None,
        attention_sinks=architecture.attention_sinks,
        attention_output_bias=architecture.attention_output_bias,
        latent=latent,
        experts=derive_experts(config),
        prediction_layers=whole_number(config, "num_nextn_predict_layers", 0) if latent else 0,
        quantisation=_quantisation(config),
    )
    return _with_multipliers(shape, config) if architecture.multipliers else shape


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
    architecture = config.architecture
    supported: dict[str, tuple[object, ...]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (True,) if architecture.attention_output_bias else (False, architecture.qkv_bias),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "dual_chunk_attention_config": (),
        "is_causal": (True,),
        "tie_word_embeddings": (False, True),
    }
    if not architecture.latent_attention:
        supported["kv_lora_rank"] = (0,)
    if architecture.experts == "deepseek_v3":
        supported |= {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
    for key, values in supported.items():
        value = config.fields.get(key)
        if value is not None and value not in values:
            shown = "" if isinstance(value, dict) else f" {value!r}"
            raise UnsupportedModelError(f"{key}{shown} in config.json is not supported")


def _quantisation(config: ModelConfig) -> Fp8Weights | Literal["mxfp4"] | None:
    match config.fields.get("quantization_config"):
        case None:
            return None
        case {"quant_method": "mxfp4"} if config.architecture.experts == "gpt_oss":
            return "mxfp4"
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0 and max(rows, columns) < 2**31
        ):
            return Fp8Weights(rows, columns)
    stated = config.fields["quantization_config"]
    method = stated.get("quant_method") if isinstance(stated, dict) else None
    raise UnsupportedModelError(
        f"quantization_config{f' with quant_method {method}' if method else ''} is not supported; "
        "use an unquantised checkpoint, fp8 with a weight_block_size, or gpt-oss's mxfp4"
    )


def _heads(config: ModelConfig, latent: LatentAttention | None) -> tuple[int, int]:
    """The number of KV heads, and the size of a query."""
    if latent:
        return 1, config.count("qk_nope_head_dim") + latent.rotary_size
    kv_heads = config.count("num_key_value_heads", config.heads)
    default_size = config.architecture.default_head_size or config.hidden_size // config.heads
    size = config.count("head_dim", default_size)
    if config.heads % kv_heads:
        raise UnsupportedModelError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads")
    if size % 2:
        raise UnsupportedModelError(f"head_dim ({size}) must be even")
    return kv_heads, size


def _latent_attention(config: ModelConfig) -> LatentAttention:
    if (rotary_size := config.count("qk_rope_head_dim")) % 2:
        raise UnsupportedModelError(f"qk_rope_head_dim ({rotary_size}) must be even")
    return LatentAttention(
        rank=config.count("kv_lora_rank"),
        rotary_size=rotary_size,
        value_size=config.count("v_head_dim"),
        query_rank=whole_number(config, "q_lora_rank", 0) or None,
        interleaved=flag(config, "rope_interleave"),
    )


def _with_multipliers(shape: ModelShape, config: ModelConfig) -> ModelShape:
    return replace(
        shape,
        attention_multiplier=config.number("attention_multiplier", 1),
        embedding_multiplier=config.number("embedding_multiplier", 1),
        residual_multiplier=config.number("residual_multiplier", 1),
        logits_divisor=config.number("logits_scaling", 1),
    )


def _layers_without_rope(config: ModelConfig) -> frozenset[int]:
    if not config.architecture.layers_without_rope:
        return frozenset()
    # Despite the key's name, 1 marks a layer that has RoPE.
    if (has_rope := per_layer(config, "no_rope_layers", (0, 1))) is not None:
        return frozenset(layer for layer, has in enumerate(has_rope) if not has)
    interval = config.count("no_rope_layer_interval", 4)
    return frozenset(range(interval - 1, config.layers, interval))


def _sliding_window(config: ModelConfig, without_rope: frozenset[int]) -> tuple[int | None, frozenset[int]]:
    """The window, and the layers that attend to the whole context all the same."""
    rule, fields = config.architecture.sliding_window, config.fields
    applies = rule == "always" or (rule == "if_enabled" and fields.get("use_sliding_window"))
    if rule == "never" or fields.get("sliding_window", _DEFAULT_WINDOW) is None:
        return None, frozenset()
    if not applies and config.architecture.window_layers == "without_rope" and _listed_window_layers(config):
        raise UnsupportedModelError(  # transformers then has the window in some of its attention kernels.
            "layer_types in config.json has sliding_attention, but use_sliding_window is not true"
        )
    if not applies or not (windowed := _window_layers(config, without_rope)):
        return None, frozenset()
    return config.count("sliding_window", _DEFAULT_WINDOW), frozenset(range(config.layers)) - windowed


def _listed_window_layers(config: ModelConfig) -> frozenset[int] | None:
    if (kinds := per_layer(config, "layer_types", ("full_attention", "sliding_attention"))) is None:
        return None
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")


def _window_layers(config: ModelConfig, without_rope: frozenset[int]) -> frozenset[int]:
    rule = config.architecture.window_layers
    if (listed := _listed_window_layers(config)) is not None:
        if rule == "only_all" and len(listed) < config.layers:
            raise UnsupportedModelError(
                f"layer_types in config.json has full_attention, but every layer of a {config.model_type} "
                "model has its sliding_window"
            )
        return listed
    match rule:
        case "all" | "only_all":
            return frozenset(range(config.layers))
        case "last":
            first = whole_number(config, "max_window_layers", _DEFAULT_WINDOW_LAYERS)
            return frozenset(range(first, config.layers))
        case "even":
            return frozenset(range(0, config.layers, 2))
        case "without_rope":
            return without_rope
