"""Derives a `ModelShape`'s RoPE from `config.json`, with the meaning that transformers gives each key."""

import math

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_keys import flag
from tercet_core.shape import LinearScaling, Llama3Scaling, YarnScaling

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def derive_rope(config: ModelConfig) -> tuple[float, Llama3Scaling | LinearScaling | YarnScaling | None]:
    """The base of the frequencies, and their scaling."""
    rope = _parameters(config)
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    _refuse_lost_theta(config, theta)
    match _kind(rope):
        case "default":
            return theta, None
        case "linear":
            return theta, LinearScaling(rope.number("factor"))
        case "llama3":
            return theta, _llama3(rope, config)
        case "yarn" if theta <= 1:
            raise UnsupportedModelError("rope_theta in config.json must be above 1 for yarn")
        case "yarn":
            return theta, _yarn(rope, config)
        case kind:
            message = f"rope_type {kind!r} is not supported; use default, linear, llama3 or yarn"
            raise UnsupportedModelError(message)


def latent_score_factor(config: ModelConfig) -> float:
    """DeepSeek applies YaRN's attention factor to whole scores, since RoPE reaches only a part of them."""
    rope = _parameters(config)
    if _kind(rope) == "default" or not rope.fields.get("mscale_all_dim"):
        return 1.0
    return _magnitude(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def _parameters(config: ModelConfig) -> ModelConfig:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 joins them as `rope_parameters`."""
    fields = config.fields.get("rope_scaling") or config.fields.get("rope_parameters") or {}
    if not isinstance(fields, dict) or any(isinstance(value, dict) for value in fields.values()):
        raise UnsupportedModelError("rope_parameters must be one set of parameters for all layers")
    if fields.get("partial_rotary_factor") not in (None, 1):
        raise UnsupportedModelError("partial_rotary_factor in config.json is not supported")
    return ModelConfig(fields)


def _refuse_lost_theta(config: ModelConfig, theta: float) -> None:
    """Model cards say to add `rope_scaling`. In a config of version 5, that would discard the base too."""
    replaced = config.fields.get("rope_parameters")
    if isinstance(replaced, dict) and replaced.get("rope_theta") not in (None, theta):
        raise UnsupportedModelError(
            "rope_scaling in config.json replaces rope_parameters, which has another rope_theta; "
            "move its keys into rope_parameters"
        )


def _kind(rope: ModelConfig) -> object:
    return rope.fields.get("rope_type") or rope.fields.get("type") or "default"


def _llama3(rope: ModelConfig, config: ModelConfig) -> Llama3Scaling:
    scaling = Llama3Scaling(
        factor=rope.number("factor"),
        low_freq_factor=rope.number("low_freq_factor"),
        high_freq_factor=rope.number("high_freq_factor"),
        original_context=rope.count(_ORIGINAL_CONTEXT),
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise UnsupportedModelError("high_freq_factor in config.json must be above low_freq_factor")
    if config.count(_ORIGINAL_CONTEXT, scaling.original_context) != scaling.original_context:
        # transformers 4 takes the inner one, and version 5 the outer.
        raise UnsupportedModelError(f"config.json has two values for {_ORIGINAL_CONTEXT}; remove one")
    return scaling


def _yarn(rope: ModelConfig, config: ModelConfig) -> YarnScaling:
    longest = config.count("max_position_embeddings")
    original = config.count(_ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, longest))
    factor = rope.number("factor", longest / original if "factor" in rope.fields else None)
    magnitude = _magnitude(factor, 1)
    if rope.fields.get("mscale") and rope.fields.get("mscale_all_dim"):
        own, shared = (_magnitude(factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
        magnitude = own / shared
    return YarnScaling(
        factor=factor,
        original_context=original,
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate="truncate" not in rope.fields or flag(rope, "truncate"),
        attention_factor=rope.number("attention_factor", magnitude),
    )


def _magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
