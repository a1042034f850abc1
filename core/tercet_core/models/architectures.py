"""The model architectures that Tercet knows by name.

An architecture with no entry can still be planned for and run on vLLM, since `ModelConfig` reads attention
and experts from the usual keys of `config.json`.
"""

from dataclasses import dataclass
from typing import Literal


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
    gated_mlp: bool = True


ARCHITECTURES = {
    "llama": ModelArchitecture("LlamaForCausalLM"),
    "mistral": ModelArchitecture("MistralForCausalLM", sliding_window="always"),
    "qwen2": ModelArchitecture("Qwen2ForCausalLM", qkv_bias=True, sliding_window="if_enabled"),
    "qwen3": ModelArchitecture(
        "Qwen3ForCausalLM", default_head_size=128, qk_norm=True, sliding_window="if_enabled"
    ),
    "gpt_neox": ModelArchitecture(gated_mlp=False),
    "nemotron": ModelArchitecture(gated_mlp=False),
    "phi": ModelArchitecture(gated_mlp=False),
    "starcoder2": ModelArchitecture(gated_mlp=False),
}
"""By `model_type`."""
