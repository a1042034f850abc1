"""Counts the parameters and KV of a language model of any architecture, for plans and for vLLM's memory.

Norms, biases, draft layers and the parts that read images or sound are left out.
"""

from functools import cached_property
from typing import NamedTuple

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.attention import AttentionLayer, attention_layers, block_part
from tercet_core.models.config import MissingKeyError, ModelConfig
from tercet_core.models.recurrent import hybrid_layers, layer_kinds

_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_CHOSEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_k")
_SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_SHARED_WIDTH_KEYS = (
    *("shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"),
    "moe_shared_expert_intermediate_size",
)
_DENSE_WIDTH_KEYS = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
_GATED_FAMILIES = ("gemma", "bitnet")


class ExpertsConfig(NamedTuple):
    """A model's mixture-of-experts layers, in total. A dense model has zeros."""

    layers: int = 0
    routed_parameters: int = 0
    shared_parameters: int = 0
    """The parameters of the routers and the shared experts, which every token uses."""
    chosen_share: float = 0.0
    """The share of the routed experts that one token uses."""
    routed: int = 0
    """How many routed experts a layer has."""
    width: int = 0
    """The inner size of one."""


class ModelDimensions(ModelConfig):
    """A config with the sizes that follow from it. `check` reads every key that they need."""

    def check(self) -> None:
        try:
            _ = self.parameters, self.max_context(1)
        except MissingKeyError as error:
            message = f"Tercet does not know how model_type {self.model_type!r} states its sizes"
            raise UnsupportedModelError(f"{message}: it looks for {error.key}") from None

    @cached_property
    def attention(self) -> tuple[AttentionLayer, ...]:
        return hybrid_layers(self) if self.recurrent else attention_layers(self)

    @cached_property
    def experts(self) -> ExpertsConfig:
        if not (key := self.first_key(*_EXPERT_KEYS)) or not (layers := self._count_expert_layers()):
            return ExpertsConfig()
        routed, chosen_key = self.count(key), self.first_key(*_CHOSEN_KEYS) or _CHOSEN_KEYS[0]
        if (chosen := self.count(chosen_key)) > routed:
            raise UnsupportedModelError(f"{chosen_key} in {self.label} is more than {key}")
        width = self.count_or_zero("moe_intermediate_size") or self.count("intermediate_size")
        shared = self.count_or_zero(*_SHARED_COUNT_KEYS) or self.model_type == "llama4_text"
        shared_width = self.count_or_zero(*_SHARED_WIDTH_KEYS) or shared * width
        latent = self.count_or_zero("moe_latent_size", "routed_expert_hidden_size")  # Tokens are narrowed.
        matrices = 3 if self.architecture.gated_mlp else 2
        return ExpertsConfig(
            layers=layers,
            routed_parameters=layers * routed * matrices * (latent or self.hidden_size) * width,
            shared_parameters=layers * self.hidden_size * (matrices * shared_width + routed + 2 * latent),
            chosen_share=chosen / routed,
            routed=routed,
            width=width,
        )

    @cached_property
    def mixing_layers(self) -> int:
        """The layers that have attention or recurrent state."""
        if self.architecture.one_block_layers:
            return sum(kind in ("attention", "recurrent") for kind in layer_kinds(self))
        return self.layers

    @cached_property
    def mlp_layers(self) -> int:
        """The layers with a dense MLP. Gemma 4 has one beside its experts."""
        if self.architecture.one_block_layers:
            return layer_kinds(self).count("mlp")
        return self.layers - (0 if self.first_key("enable_moe_block") else self.experts.layers)

    @cached_property
    def attention_parameters(self) -> int:
        return sum(layer.parameters for layer in self.attention)

    @cached_property
    def mlp_parameters(self) -> int:
        return self._mlp_matrices * self.hidden_size * self._sum_dense_widths()

    @property
    def common_parameters(self) -> int:
        """The parameters in the layers that every token uses, which excludes the routed experts."""
        return self.attention_parameters + self.experts.shared_parameters + self.mlp_parameters

    @cached_property
    def output_parameters(self) -> int:
        return self.vocabulary_size * self.hidden_size

    @property
    def embedding_parameters(self) -> int:
        """The parameters of the input embedding and the output projection together."""
        return self.output_parameters * (1 if self.tied_embeddings else 2)

    @property
    def parameters(self) -> int:
        return self.common_parameters + self.experts.routed_parameters + self.embedding_parameters

    @property
    def _mlp_matrices(self) -> int:
        """An MLP with SiLU has a gate, and of the others only those of a few families do."""
        activation = str(self.text_fields.get("hidden_act") or "silu")
        gated = activation.startswith(("silu", "situ", "swi")) or any(
            it in self.model_type for it in _GATED_FAMILIES
        )
        return 3 if gated and self.architecture.gated_mlp else 2

    def _count_expert_layers(self) -> int:
        if self.architecture.one_block_layers:
            return layer_kinds(self).count("experts")
        if self.first_key("mlp_layer_types"):
            return self.layers - self.by_layer("mlp_layer_types").count("dense")
        if isinstance(self.text_fields.get("moe_layer_freq"), list):
            return sum(map(bool, self.by_layer("moe_layer_freq")))
        if listed := self.text_fields.get("moe_layers_enum"):
            return len(listed if isinstance(listed, list) else str(listed).split(","))
        first = self.count_or_zero("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
        period = self.count_or_zero("decoder_sparse_step", "interleave_moe_layer_step") or 1
        dense = listed if isinstance(listed := self.text_fields.get("mlp_only_layers"), list) else []
        return sum((number + 1) % period == 0 and number not in dense for number in range(first, self.layers))

    def _sum_dense_widths(self) -> int:
        if self.first_key("block_configs"):
            parts = (block_part(self, block, "ffn") for block in self.by_layer("block_configs"))
            widths = (int(2 * part.number("ffn_mult") * self.hidden_size / 3) for part in parts if part)
            return sum(width + -width % 256 for width in widths)
        layers = self.mlp_layers
        return layers and layers * self.count(self.first_key(*_DENSE_WIDTH_KEYS) or "intermediate_size")
