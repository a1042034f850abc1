"""Describes hybrid models, in which most layers keep a state of fixed size in place of KV.

A state is described as KV with a window of one token: a sequence holds, reads and hands off one of them,
whatever its length.
"""

from typing import Literal

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.attention import AttentionLayer, attention_layers
from tercet_core.models.config import ModelConfig
from tercet_proto.kv_spec import LayerKv

BlockKind = Literal["recurrent", "attention", "mlp", "experts"]
_KINDS: dict[str, BlockKind] = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "recurrent"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "experts"),
}
_OPERATIONS = 6
"""For each number of a state and each token: to decay it, to update it and to read it out."""


def hybrid_layers(config: ModelConfig) -> tuple[AttentionLayer, ...]:
    """The recurrent layers of Gated DeltaNet, Kimi Delta Attention or Nemotron-H, and then the others."""
    if config.first_key("linear_num_value_heads"):
        layer = _gated_delta_net(config)
    elif config.model_type == "kimi_linear":
        layer = _kimi_delta(config)
    elif config.architecture.one_block_layers:
        layer = _mamba2(config)
    else:
        raise UnsupportedModelError(f"its kind of recurrent state ({config.recurrent}) is not modelled")
    kinds = layer_kinds(config)
    if not (full := kinds.count("attention")):
        raise UnsupportedModelError("none of its layers has attention, which is not modelled")
    others = attention_layers(config.with_section({"num_hidden_layers": full, "layer_types": None}))
    return (layer,) * kinds.count("recurrent") + others


def layer_kinds(config: ModelConfig) -> list[BlockKind]:
    """What each layer of a hybrid model has. Only Nemotron-H has layers that are an MLP or experts alone."""
    if key := config.first_key("layers_block_type", "layer_types"):
        names = config.by_layer(key)
    elif isinstance(pattern := config.text_fields.get("hybrid_override_pattern"), str):
        names = list(pattern[: config.layers])
    elif isinstance(listed := _linear_section(config).text_fields.get("kda_layers"), list):
        names = ["M" if number + 1 in listed else "*" for number in range(config.layers)]
    else:
        period = config.count("full_attention_interval")
        names = ["M" if (number + 1) % period else "*" for number in range(config.layers)]
    if unknown := [name for name in names if str(name) not in _KINDS]:
        raise UnsupportedModelError(f"it has layers of the kind {unknown[0]!r}, which is not modelled")
    return [_KINDS[name] for name in names]


def _gated_delta_net(config: ModelConfig) -> AttentionLayer:
    heads, value_size = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
    key_size = config.count("linear_key_head_dim")
    keys, values = config.count("linear_num_key_heads") * key_size, heads * value_size
    parameters = config.hidden_size * (2 * keys + 3 * values + 2 * heads)
    return _state(heads, key_size * value_size, parameters, _state_bytes(config, "mamba_ssm_dtype"))


def _kimi_delta(config: ModelConfig) -> AttentionLayer:
    section, hidden = _linear_section(config), config.hidden_size
    heads = config.count_or_zero("linear_num_heads") or section.count("num_heads")
    size = config.count_or_zero("linear_head_dim") or section.count("head_dim")
    low_rank = size * (hidden + heads * size)
    gate = hidden * heads * size if section.first_key("use_full_rank_gate") else low_rank
    return _state(heads, size * size, hidden * heads * (4 * size + 1) + low_rank + gate, value_bytes=4)


def _mamba2(config: ModelConfig) -> AttentionLayer:
    heads, size, state = map(config.count, ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"))
    parameters = config.hidden_size * (3 * heads * size + 2 * config.count("n_groups") * state + heads)
    return _state(heads, size * state, parameters, _state_bytes(config, "mamba_ssm_cache_dtype"))


def _linear_section(config: ModelConfig) -> ModelConfig:
    return config.with_section(config.text_fields.get("linear_attn_config"))


def _state_bytes(config: ModelConfig, key: str) -> int:
    return 4 if config.text_fields.get(key) == "float32" else 2


def _state(heads: int, size: int, parameters: int, value_bytes: int) -> AttentionLayer:
    """The short convolution's state, a few percent more, is left out."""
    kv, operations = LayerKv(heads, size, 0, window=1), _OPERATIONS * heads * size
    return AttentionLayer(kv, parameters, operations, operations, value_bytes=value_bytes, recurrent=True)
