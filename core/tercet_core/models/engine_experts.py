"""Derives a `ModelShape`'s mixture of experts from `config.json`."""

from dataclasses import replace

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_keys import flag, whole_number
from tercet_core.shape import ClampedActivation, Experts, GroupedRouting

_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")


def derive_experts(config: ModelConfig) -> Experts | None:
    """None if no layer has experts."""
    if (family := config.architecture.experts) is None:
        return None
    key = next((key for key in _COUNT_KEYS if key in config.fields), _COUNT_KEYS[-1])
    count, chosen = config.count(key), config.count("num_experts_per_tok")
    if chosen > count:
        raise UnsupportedModelError(f"num_experts_per_tok in config.json is more than {key}")
    experts = Experts(count, chosen, config.count("intermediate_size"))
    if family == "qwen3_moe":
        experts = _qwen3(experts, config)
    elif family == "deepseek_v3":
        experts = _deepseek(experts, config)
    elif family == "gpt_oss":
        activation = ClampedActivation(config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702))
        experts = replace(experts, bias=True, activation=activation)
    return experts if len(experts.dense_layers) < config.layers else None


def _qwen3(experts: Experts, config: ModelConfig) -> Experts:
    step, listed = config.count("decoder_sparse_step", 1), config.fields.get("mlp_only_layers") or []
    if not isinstance(listed, list):
        raise UnsupportedModelError("mlp_only_layers in config.json must be a list of layers")
    return replace(
        experts,
        size=config.count("moe_intermediate_size"),
        normalised=flag(config, "norm_topk_prob"),
        dense_layers=frozenset(it for it in range(config.layers) if it in listed or (it + 1) % step),
    )


def _deepseek(experts: Experts, config: ModelConfig) -> Experts:
    groups, chosen_groups = config.count("n_group"), config.count("topk_group")
    members, left_over = divmod(experts.count, groups)
    if left_over or members < 2:
        raise UnsupportedModelError("n_group in config.json must divide the experts into groups of 2 or more")
    if chosen_groups > groups or chosen_groups * members < experts.chosen:
        raise UnsupportedModelError(
            "topk_group in config.json must be at most n_group, and hold num_experts_per_tok experts"
        )
    size = config.count("moe_intermediate_size")
    return replace(
        experts,
        size=size,
        normalised=flag(config, "norm_topk_prob"),
        dense_layers=frozenset(range(config.layers)[: whole_number(config, "first_k_dense_replace", 0)]),
        shared_size=size * whole_number(config, "n_shared_experts", 0),
        grouped_routing=GroupedRouting(groups, chosen_groups, config.number("routed_scaling_factor")),
    )
