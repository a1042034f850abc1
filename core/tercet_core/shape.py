"""A model's dimensions, as a back end receives them. This module is public."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from tercet_core.errors import UnsupportedModelError
from tercet_proto.kv_spec import KvSpec, LayerKv

Feature = Literal[
    "linear RoPE",
    "YaRN",
    "layers without RoPE",
    "multipliers",
    "sliding windows",
    "attention sinks",
    "attention output bias",
    "latent attention",
    "experts",
    "shared experts",
    "grouped routing",
    "expert biases",
    "clamped activation",
    "quantised checkpoints",
]
"""What goes beyond Llama and Qwen. A back end is given only models whose features it has declared."""


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    """The parameters of Llama 3's scaling of RoPE frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True, slots=True)
class LinearScaling:
    """Divides every RoPE frequency by `factor`."""

    factor: float


@dataclass(frozen=True, slots=True)
class YarnScaling:
    """The parameters of YaRN's scaling of RoPE."""

    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float
    """Multiplies the cosines and sines, so it is part of each cached key."""


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """DeepSeek's attention (MLA). A token's keys and values for every head come from one cached vector."""

    rank: int
    rotary_size: int
    """The last dimensions of each query and key. Only they get RoPE, and all heads share the key's."""
    value_size: int
    query_rank: int | None
    """None: queries come from one matrix instead of two."""
    interleaved: bool
    """The matrices give RoPE's pairs side by side. The cache has all first members, then all second ones."""


@dataclass(frozen=True, slots=True)
class GroupedRouting:
    """DeepSeek's router. Scores are sigmoids, and a learned bias is added to them only to choose experts.

    A group's score is the sum of its two best. Experts are chosen from the best groups.
    """

    groups: int
    chosen_groups: int
    scale: float
    """Multiplies the chosen experts' weights, after they are normalised."""


@dataclass(frozen=True, slots=True)
class ClampedActivation:
    """gpt-oss's `(up + 1) * gate * sigmoid(alpha * gate)`. `gate` is cut off above, and `up` both ways."""

    limit: float
    alpha: float


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of experts in place of a layer's MLP.

    The router's softmax over all experts gives their weights. The outputs of the `chosen` best are summed.
    """

    count: int
    chosen: int
    size: int
    """The width of one expert's MLP."""
    normalised: bool = True
    """The chosen experts' weights are divided by their sum."""
    dense_layers: frozenset[int] = frozenset()
    """The layers that have a plain MLP of `ModelShape.mlp_size` instead."""
    shared_size: int = 0
    """The width of an MLP that every token also passes through."""
    grouped_routing: GroupedRouting | None = None
    bias: bool = False
    """The router and each of the experts' matrices have a bias."""
    activation: ClampedActivation | None = None
    """None: SiLU of the gate, times `up`."""


@dataclass(frozen=True, slots=True)
class Fp8Weights:
    """A checkpoint's E4M3 matrices each have a `weight_scale_inv`, which multiplies blocks of this size."""

    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class ModelShape:
    """The dimensions and options of a decoder. `models.engine_shape` derives it from `config.json`."""

    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    """Of a query and of a key. Also of a value, except with `latent`."""
    vocabulary_size: int
    max_context: int
    norm_epsilon: float
    rope_theta: float
    rope_scaling: Llama3Scaling | LinearScaling | YarnScaling | None
    tied_embeddings: bool
    qkv_bias: bool
    qk_norm: bool
    """Queries and keys get an RMS norm per head, before RoPE."""
    sliding_window: int | None
    """A token attends to this many positions, its own included."""
    layers_without_window: frozenset[int] = frozenset()
    layers_without_rope: frozenset[int] = frozenset()
    attention_multiplier: float | None = None
    """Multiplies attention's scores. None: one over the root of `head_size`."""
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    """Multiplies what attention and the MLP add to the residual."""
    logits_divisor: float = 1.0
    attention_sinks: bool = False
    """Each head has a learned score that joins its softmax and has no value."""
    attention_output_bias: bool = False
    latent: LatentAttention | None = None
    experts: Experts | None = None
    prediction_layers: int = 0
    """Layers for multi-token prediction, which a checkpoint may hold after the others. They are not run."""
    quantisation: Fp8Weights | Literal["mxfp4"] | None = None
    """How the checkpoint stores matrices. The model is what they give when they are widened to bf16."""

    @property
    def features(self) -> frozenset[Feature]:
        experts = self.experts
        multipliers = (self.embedding_multiplier, self.residual_multiplier, self.logits_divisor)
        used: dict[Feature, object] = {
            "linear RoPE": isinstance(self.rope_scaling, LinearScaling),
            "YaRN": isinstance(self.rope_scaling, YarnScaling),
            "layers without RoPE": self.layers_without_rope,
            "multipliers": self.attention_multiplier is not None or multipliers != (1, 1, 1),
            "sliding windows": self.sliding_window,
            "attention sinks": self.attention_sinks,
            "attention output bias": self.attention_output_bias,
            "latent attention": self.latent,
            "experts": experts,
            "shared experts": experts and experts.shared_size,
            "grouped routing": experts and experts.grouped_routing,
            "expert biases": experts and experts.bias,
            "clamped activation": experts and experts.activation,
            "quantised checkpoints": self.quantisation,
        }
        return frozenset(feature for feature, value in used.items() if value)

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or float(self.head_size**-0.5)

    @property
    def rotary_size(self) -> int:
        return self.latent.rotary_size if self.latent else self.head_size

    @property
    def rope_factor(self) -> float:
        """Multiplies RoPE's cosines and sines."""
        return self.rope_scaling.attention_factor if isinstance(self.rope_scaling, YarnScaling) else 1.0

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.layers_without_window else self.sliding_window

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    @property
    def kv_spec(self) -> KvSpec:
        if self.latent:
            return KvSpec((LayerKv.latent(self.latent.rank, self.latent.rotary_size),) * self.layers)
        sizes = self.kv_heads, self.head_size, self.head_size
        return KvSpec(tuple(LayerKv(*sizes, self.window_of(layer)) for layer in range(self.layers)))

    @property
    def kv_values_per_token(self) -> int:
        return self.kv_spec.values_per_token

    @property
    def parameters(self) -> int:
        """The parameters in matrices. Norms and biases would add well under 0.1%."""
        widths = self.layers * 3 * self.mlp_size
        if experts := self.experts:
            width = 3 * (experts.count * experts.size + experts.shared_size) + experts.count
            widths += (self.layers - len(experts.dense_layers)) * (width - 3 * self.mlp_size)
        embeddings = self.vocabulary_size * (1 if self.tied_embeddings else 2)
        return self.layers * self._attention_parameters() + self.hidden_size * (widths + embeddings)

    def context(self, wanted: int | None) -> int:
        """The context to serve, given the manifest's `maxContext`."""
        context = wanted or self.max_context
        if context > self.max_context:
            raise UnsupportedModelError(
                f"maxContext is {context}, but the model's max_position_embeddings is {self.max_context}"
            )
        return context

    def for_context(self, context: int) -> Self:
        """The shape to run. A window that holds the whole context has no effect, so it is left out."""
        if self.sliding_window is None or context > self.sliding_window:
            return self
        return replace(self, sliding_window=None, layers_without_window=frozenset())

    def _attention_parameters(self) -> int:
        hidden, queries = self.hidden_size, self.heads * self.head_size
        if (latent := self.latent) is None:
            return 2 * hidden * (queries + self.kv_heads * self.head_size)
        to_queries = latent.query_rank * (hidden + queries) if latent.query_rank else hidden * queries
        expanded = self.heads * (self.head_size - latent.rotary_size + latent.value_size)
        to_kv = hidden * (latent.rank + latent.rotary_size) + latent.rank * expanded
        return to_queries + to_kv + self.heads * latent.value_size * hidden
