"""A model's dimensions, as a back end receives them. This module is public."""

from dataclasses import dataclass

from tercet_core.errors import UnsupportedModelError
from tercet_proto.kv_spec import KvSpec


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    """The parameters of Llama 3's scaling of RoPE frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True, slots=True)
class ModelShape:
    """The dimensions and options of a dense decoder. `models.engine_shape` derives it from `config.json`."""

    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    max_context: int
    norm_epsilon: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    tied_embeddings: bool
    qkv_bias: bool
    qk_norm: bool
    """Queries and keys get an RMS norm per head, before RoPE."""
    sliding_window: int | None
    """Windows are not implemented, but a context that fits in the window does not need them."""

    @property
    def kv_spec(self) -> KvSpec:
        return KvSpec.dense(self.layers, self.kv_heads, self.head_size)

    @property
    def kv_values_per_token(self) -> int:
        return self.kv_spec.values_per_token

    @property
    def parameters(self) -> int:
        """The parameters in matrices. Norms and biases would add well under 0.1%."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        embeddings = self.vocabulary_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.mlp_size) + embeddings)

    def context(self, wanted: int | None) -> int:
        """The context to serve, given the manifest's `maxContext`."""
        context = wanted or self.max_context
        if context > self.max_context:
            raise UnsupportedModelError(
                f"maxContext is {context}, but the model's max_position_embeddings is {self.max_context}"
            )
        if self.sliding_window is not None and context > self.sliding_window:
            raise UnsupportedModelError(
                f"sliding_window attention is not supported; set maxContext to {self.sliding_window} or less"
            )
        return context
