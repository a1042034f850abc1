"""Reads a model's Hugging Face `config.json`, for the workers, the gateway, the operator and the planner."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.architectures import ARCHITECTURES, ModelArchitecture
from tercet_proto.kv_spec import KvSpec, LayerKv

_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")


class AttentionConfig(NamedTuple):
    """A model's attention: the KV that it stores, and the parameters and arithmetic of one layer."""

    kv_spec: KvSpec
    parameters: int
    prefill_operations: int
    """For each pair of a query and a key, like `decode_operations`."""
    decode_operations: int


class ExpertsConfig(NamedTuple):
    """A model's mixture-of-experts layers, in total. A dense model has zeros."""

    layers: int = 0
    routed_parameters: int = 0
    shared_parameters: int = 0
    """The parameters of the routers and the shared experts, which every token uses."""
    chosen_share: float = 0.0
    """The share of the routed experts that one token uses."""


@dataclass(frozen=True)
class ModelConfig:
    """The contents of a model's `config.json`.

    Each property checks its keys when it is first read, and raises UnsupportedModelError for a bad one. So
    the gateway, which needs only three keys, accepts architectures that the rest of Tercet cannot describe.
    """

    fields: Mapping[str, Any]
    label: str = "config.json"
    """How error messages refer to the file."""

    @classmethod
    def read(cls, folder: Path, label: str = "config.json") -> Self:
        return cls(read_json(folder / "config.json"), label)

    @cached_property
    def text_fields(self) -> Mapping[str, Any]:
        """The language model's keys, which a multimodal checkpoint nests under `text_config`."""
        nested = self.fields.get("text_config")
        return {**self.fields, **nested} if isinstance(nested, dict) else self.fields

    @property
    def architecture(self) -> ModelArchitecture:
        return ARCHITECTURES.get(str(self.text_fields.get("model_type")), ModelArchitecture())

    @cached_property
    def layers(self) -> int:
        return self.count("num_hidden_layers")

    @cached_property
    def hidden_size(self) -> int:
        return self.count("hidden_size")

    @cached_property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def vocabulary_size(self) -> int:
        return self.count("vocab_size")

    def max_context(self, default: int | None = None) -> int:
        return self.count("max_position_embeddings", default)

    @property
    def eos_tokens(self) -> list[int]:
        return eos_tokens(self.fields)

    @property
    def tied_embeddings(self) -> bool:
        return bool(self.text_fields.get("tie_word_embeddings"))

    @property
    def quantization(self) -> str | None:
        """The method by which the checkpoint is quantised, such as `fp8`."""
        settings = self.fields.get("quantization_config")
        return str(settings.get("quant_method")) if isinstance(settings, dict) else None

    @property
    def attention_window(self) -> int | None:
        """The number of recent tokens that some layers attend to, if the config states one."""
        fields = self.text_fields
        sliding = fields.get("use_sliding_window", True) and fields.get("sliding_window")
        window = sliding or fields.get("attention_chunk_size")
        return window if type(window) is int and window > 0 else None

    @property
    def kv_spec(self) -> KvSpec:
        return self.attention.kv_spec

    @cached_property
    def attention(self) -> AttentionConfig:
        """Layers with a sliding window count as full attention."""
        kinds = self.text_fields.get("layer_types")
        unknown = isinstance(kinds, list) and any(kind not in _ATTENTION_LAYERS for kind in kinds)
        if unknown or any(key.startswith(("mamba_", "linear_", "ssm_")) for key in self.text_fields):
            raise UnsupportedModelError("it has recurrent layers, and Tercet knows only attention")
        return self._latent_attention() if self.text_fields.get("kv_lora_rank") else self.grouped_attention()

    @cached_property
    def experts(self) -> ExpertsConfig:
        if not (key := next((key for key in _EXPERT_KEYS if self.text_fields.get(key)), None)):
            return ExpertsConfig()
        optional = self._count_or_zero
        routed, chosen = self.count(key), self.count("num_experts_per_tok")
        if chosen > routed:
            raise UnsupportedModelError(f"num_experts_per_tok in {self.label} is more than {key}")
        width = optional("moe_intermediate_size") or self.count("intermediate_size")
        interval = optional("decoder_sparse_step") or optional("interleave_moe_layer_step") or 1
        layers = max(self.layers - optional("first_k_dense_replace"), 0) // interval
        shared_width = width * optional("n_shared_experts") + optional("shared_expert_intermediate_size")
        return ExpertsConfig(
            layers=layers,
            routed_parameters=layers * routed * 3 * self.hidden_size * width,
            shared_parameters=layers * self.hidden_size * (3 * shared_width + routed),
            chosen_share=chosen / routed,
        )

    @cached_property
    def common_parameters(self) -> int:
        """The parameters in the layers that every token uses, which excludes the routed experts."""
        total = self.layers * self.attention.parameters + self.experts.shared_parameters
        if dense_layers := self.layers - self.experts.layers:
            width = self.count("intermediate_size_mlp", self.count("intermediate_size"))
            total += dense_layers * (3 if self.architecture.gated_mlp else 2) * self.hidden_size * width
        return total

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

    def number(self, key: str, default: float | None = None) -> float:
        """The value of a key that must be a positive number."""
        value = default if self.text_fields.get(key) is None else self.text_fields[key]
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            raise UnsupportedModelError(f"{key} in {self.label} must be a positive number, not {value!r}")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        """The value of a key that must be a positive whole number."""
        value = self.number(key, default)
        if not value.is_integer() or value >= 2**31:
            message = f"{key} in {self.label} must be a whole number below 2^31, not {value}"
            raise UnsupportedModelError(message)
        return int(value)

    def grouped_attention(self) -> AttentionConfig:
        kv_heads = self.count("num_key_value_heads", self.heads)
        size = self.count("head_dim", self.architecture.default_head_size or self.hidden_size // self.heads)
        parameters, operations = 2 * (self.heads + kv_heads) * size * self.hidden_size, 4 * self.heads * size
        return AttentionConfig(KvSpec.dense(self.layers, kv_heads, size), parameters, operations, operations)

    def _count_or_zero(self, key: str) -> int:
        return self.count(key) if self.text_fields.get(key) else 0

    def _latent_attention(self) -> AttentionConfig:
        """MLA. Prefill expands the latent to keys and values. Decode uses it as is, with more arithmetic."""
        hidden, heads = self.hidden_size, self.heads
        latent, rotary = self.count("kv_lora_rank"), self.count("qk_rope_head_dim")
        plain, value = self.count("qk_nope_head_dim"), self.count("v_head_dim")
        queries, query_rank = heads * (plain + rotary), self._count_or_zero("q_lora_rank")
        to_queries = query_rank * (hidden + queries) if query_rank else hidden * queries
        to_kv = hidden * (latent + rotary) + latent * heads * (plain + value)
        return AttentionConfig(
            kv_spec=KvSpec((LayerKv.latent(latent, rotary),) * self.layers),
            parameters=to_queries + to_kv + heads * value * hidden,
            prefill_operations=2 * heads * (plain + rotary + value),
            decode_operations=2 * heads * (2 * latent + rotary),
        )


def eos_tokens(fields: Mapping[str, Any]) -> list[int]:
    """The end-of-sequence ids in a `config.json` or `generation_config.json`, as one id or a list."""
    value = fields.get("eos_token_id")
    return [it for it in (value if isinstance(value, list) else [value]) if isinstance(it, int) and it >= 0]


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files, which must hold an object."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UnsupportedModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UnsupportedModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UnsupportedModelError(f"{path} does not hold a JSON object")
    return value
