"""What a model makes hardware do: the parameters that it reads, the KV that it keeps and its operations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tercet_core.errors import UnsupportedModelError
from tercet_core.shape import count_in

Config = Mapping[str, Any]

_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_UNGATED = ("gpt_neox", "nemotron", "phi", "starcoder2")


@dataclass(frozen=True)
class Attention:
    """Of one layer."""

    parameters: int
    kv_values: int
    """For each token."""
    kv_heads: int
    """How many ways a token's KV can be split."""
    prefill_operations: int
    """For each pair of a query and a key."""
    decode_operations: int


@dataclass(frozen=True)
class Experts:
    layers: int = 0
    parameters: int = 0
    """Of all routed experts in all layers."""
    chosen_share: float = 0.0


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    heads: int
    context: int
    attention: Attention
    experts: Experts
    common_parameters: int
    """Those in the layers that every token uses."""
    output_parameters: int
    embedding_parameters: int
    """0 if they are the output's."""
    window: int | None = None
    """The tokens that some layers attend to, if that is less than the context. Costs do not count it."""

    @property
    def parameters(self) -> int:
        ends = self.output_parameters + self.embedding_parameters
        return self.common_parameters + self.experts.parameters + ends


def parse_architecture(config: Config) -> Architecture:
    """From a Hugging Face config. Sliding windows count as full attention."""
    if isinstance(inner := config.get("text_config"), dict):
        config = {**config, **inner}
    _refuse_recurrent(config)
    layers, hidden = count_in(config, "num_hidden_layers"), count_in(config, "hidden_size")
    heads, table = count_in(config, "num_attention_heads"), count_in(config, "vocab_size") * hidden
    attention = (_latent if config.get("kv_lora_rank") else _grouped)(config, hidden, heads)
    experts, shared = _experts(config, layers, hidden)
    matrices = 2 if config.get("model_type") in _UNGATED else 3
    dense = (layers - experts.layers) * matrices * hidden
    if dense:
        dense *= count_in(config, "intermediate_size_mlp", count_in(config, "intermediate_size"))
    context = count_in(config, "max_position_embeddings", 131_072)
    return Architecture(
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        context=context,
        attention=attention,
        experts=experts,
        common_parameters=layers * attention.parameters + dense + shared,
        output_parameters=table,
        embedding_parameters=0 if config.get("tie_word_embeddings") else table,
        window=_window(config, context),
    )


def _window(config: Config, context: int) -> int | None:
    used = config.get("use_sliding_window", True)
    window = (used and config.get("sliding_window")) or config.get("attention_chunk_size")
    return window if type(window) is int and 0 < window < context else None


def _refuse_recurrent(config: Config) -> None:
    kinds = config.get("layer_types")
    others = isinstance(kinds, list) and any(kind not in _ATTENTION_LAYERS for kind in kinds)
    if others or any(key.startswith(("mamba_", "linear_", "ssm_")) for key in config):
        raise UnsupportedModelError("it has recurrent layers, and the planner knows only attention")


def _grouped(config: Config, hidden: int, heads: int) -> Attention:
    kv_heads = count_in(config, "num_key_value_heads", heads)
    size = count_in(config, "head_dim", hidden // heads)
    operations = 4 * heads * size
    return Attention(
        2 * (heads + kv_heads) * size * hidden, 2 * kv_heads * size, kv_heads, operations, operations
    )


def _latent(config: Config, hidden: int, heads: int) -> Attention:
    """Prefill expands the latent to keys and values. Decode works on it as it is, with more arithmetic."""
    latent, rotary = count_in(config, "kv_lora_rank"), count_in(config, "qk_rope_head_dim")
    plain, value = count_in(config, "qk_nope_head_dim"), count_in(config, "v_head_dim")
    queries = heads * (plain + rotary)
    to_queries = hidden * queries
    if config.get("q_lora_rank"):
        to_queries = count_in(config, "q_lora_rank") * (hidden + queries)
    to_kv = hidden * (latent + rotary) + latent * heads * (plain + value)
    return Attention(
        parameters=to_queries + to_kv + heads * value * hidden,
        kv_values=latent + rotary,
        kv_heads=1,
        prefill_operations=2 * heads * (plain + rotary + value),
        decode_operations=2 * heads * (2 * latent + rotary),
    )


def _experts(config: Config, layers: int, hidden: int) -> tuple[Experts, int]:
    """The routed ones, and the parameters of the routers and the shared experts."""
    if not (key := next((key for key in _EXPERT_KEYS if config.get(key)), None)):
        return Experts(), 0

    def optional(name: str) -> int:
        return count_in(config, name) if config.get(name) else 0

    routed, chosen = count_in(config, key), count_in(config, "num_experts_per_tok")
    if chosen > routed:
        raise UnsupportedModelError(f"num_experts_per_tok in config.json is more than {key}")
    width = optional("moe_intermediate_size") or count_in(config, "intermediate_size")
    every = optional("decoder_sparse_step") or optional("interleave_moe_layer_step") or 1
    sparse = max(layers - optional("first_k_dense_replace"), 0) // every
    shared = width * optional("n_shared_experts") + optional("shared_expert_intermediate_size")
    experts = Experts(sparse, sparse * routed * 3 * hidden * width, chosen / routed)
    return experts, sparse * hidden * (3 * shared + routed)
