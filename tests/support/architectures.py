"""Settings for `write_checkpoint`: tiny models with each feature that `ModelShape.features` can name.

The values are such that every feature changes the output by far more than the tests' tolerances.
"""

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_GRANITE = {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 48}
_QWEN3_MOE = {"family": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_DEEPSEEK = {
    "family": "deepseek_v3",
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 1.0},
}
ARCHITECTURE_MODELS = {
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "yarn": {"family": "qwen3", "rope_parameters": YARN},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
    "granite": {"family": "granite", **_GRANITE},
    "granitemoe": {"family": "granitemoe", **_GRANITE, **_EXPERTS},
    "mixtral": {"family": "mixtral", **_EXPERTS},
    "qwen3-moe": {**_QWEN3_MOE, "norm_topk_prob": True},
    "qwen3-moe-mixed": {**_QWEN3_MOE, "num_hidden_layers": 3, "mlp_only_layers": [1], "hub_names": False},
    "mistral-window": {"family": "mistral", "sliding_window": 40},
    "qwen2-window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
    "deepseek-v3": _DEEPSEEK,
    "deepseek-v3-plain": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "rope_interleave": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "norm_topk_prob": False,
        "hub_names": False,
    },
    "gpt-oss": {
        "family": "gpt_oss",
        **_EXPERTS,
        "sliding_window": 40,
        "swiglu_limit": 1.0,
        "rope_parameters": YARN | {"truncate": False},
    },
}
