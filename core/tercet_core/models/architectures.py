"""The model architectures that Tercet knows by name.

An architecture with no entry can still be planned for and run on vLLM, since `ModelConfig` reads attention
and experts from the usual keys of `config.json`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ModelArchitecture:
    """The properties of a `model_type` that its `config.json` does not state."""

    transformers_class: str | None = None
    """Its class in transformers. Set only if Tercet's own engine can run it."""
    default_head_size: int | None = None
    """None: the hidden size divided by the number of heads."""
    qkv_bias: bool = False
    qk_norm: bool = False
    sliding_window: Literal["never", "always", "if_enabled"] = "never"
    """When the key `sliding_window` applies. `if_enabled` depends on the key `use_sliding_window`."""
    window_layers: Literal["all", "only_all", "last", "even", "without_rope"] = "all"
    """Which layers have the window if `layer_types` is absent. `last` starts at `max_window_layers`.

    With `only_all`, transformers ignores `layer_types`.
    """
    gated_mlp: bool = True
    one_block_layers: bool = False
    """Whether a layer is one of Mamba, attention, an MLP and experts, and not a pair of them."""
    layers_without_rope: bool = False
    multipliers: bool = False
    """Granite's four."""
    attention_sinks: bool = False
    attention_output_bias: bool = False
    latent_attention: bool = False
    experts: Literal["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"] | None = None
    """The family whose keys, routing and tensors its experts follow."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers takes for keys that are absent, where that differs from Llama."""


_DEEPSEEK_V3 = ModelArchitecture(
    "DeepseekV3ForCausalLM",
    latent_attention=True,
    experts="deepseek_v3",
    defaults={
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    },
)
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}

ARCHITECTURES = {
    "llama": ModelArchitecture("LlamaForCausalLM"),
    "mistral": ModelArchitecture("MistralForCausalLM", sliding_window="always"),
    "qwen2": ModelArchitecture(
        "Qwen2ForCausalLM", qkv_bias=True, sliding_window="if_enabled", window_layers="last"
    ),
    "qwen3": ModelArchitecture(
        "Qwen3ForCausalLM",
        default_head_size=128,
        qk_norm=True,
        sliding_window="if_enabled",
        window_layers="last",
    ),
    "smollm3": ModelArchitecture(
        "SmolLM3ForCausalLM",
        sliding_window="if_enabled",
        window_layers="without_rope",
        layers_without_rope=True,
        defaults={"rope_theta": 2e6, "sliding_window": None, "tie_word_embeddings": True},
    ),
    "granite": ModelArchitecture("GraniteForCausalLM", multipliers=True),
    "granitemoe": ModelArchitecture("GraniteMoeForCausalLM", multipliers=True, experts="mixtral"),
    "mixtral": ModelArchitecture(
        "MixtralForCausalLM",
        sliding_window="always",
        window_layers="only_all",
        experts="mixtral",
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None},
    ),
    "qwen3_moe": ModelArchitecture(
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        sliding_window="if_enabled",
        window_layers="only_all",
        experts="qwen3_moe",
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "gpt_oss": ModelArchitecture(
        "GptOssForCausalLM",
        default_head_size=64,
        qkv_bias=True,
        sliding_window="always",
        window_layers="even",
        attention_sinks=True,
        attention_output_bias=True,
        experts="gpt_oss",
        defaults={
            "rope_theta": 150_000,
            "rope_parameters": _GPT_OSS_ROPE,
            "rms_norm_eps": 1e-5,
            "sliding_window": 128,
        },
    ),
    "gpt_neox": ModelArchitecture(gated_mlp=False),
    "nemotron": ModelArchitecture(gated_mlp=False),
    "nemotron_h": ModelArchitecture(gated_mlp=False, one_block_layers=True),
    "phi": ModelArchitecture(gated_mlp=False),
    "starcoder2": ModelArchitecture(gated_mlp=False),
}
"""By `model_type`."""
