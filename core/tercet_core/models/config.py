"""Reads a model's Hugging Face `config.json`, for the workers, the gateway, the operator and the planner."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.architectures import ARCHITECTURES, ModelArchitecture

UNSTATED_CONTEXT = 2048
"""The context that vLLM gives a model whose config states none."""

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
_PRESCALED_ROPE = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
"""With these, the stated context is already the extended one."""
_RECURRENT_LAYERS = ("linear_attention", "mamba", "recurrent", "conv", "hybrid")
_RECURRENT_KEYS = (
    *("linear_attn_config", "linear_conv_kernel_dim", "ssm_state_size", "mamba_d_state", "state_size"),
    *("lru_width", "conv_L_cache", "rescale_every", "chunkwise_kernel"),
)
_MAX_LAYERS = 4096
_OMITTED_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma3_text": {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
    },
    "llama": {
        "vocab_size": 32_000,
        "max_position_embeddings": 2048,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
    },
}
"""transformers 4 left its defaults out of a nested config, as in Gemma 3's and LLaVA's. By `model_type`."""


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
        fields = read_json(folder / "config.json")
        if not fields.get("quantization_config") and (file := folder / "hf_quant_config.json").is_file():
            fields["quantization_config"] = read_json(file).get("quantization")  # Older ModelOpt checkpoints.
        return cls(fields, label)

    @cached_property
    def text_fields(self) -> Mapping[str, Any]:
        """The language model's keys, which a multimodal checkpoint nests, mostly under `text_config`."""
        fields = self.fields
        for section in _TEXT_SECTIONS:
            if isinstance(nested := fields.get(section), dict):
                stated = {key: value for key, value in nested.items() if value is not None}
                fields = {**_OMITTED_DEFAULTS.get(str(nested.get("model_type")), {}), **fields, **stated}
        return fields

    @property
    def model_type(self) -> str:
        """That of the language model."""
        return str(self.text_fields.get("model_type"))

    @property
    def architecture(self) -> ModelArchitecture:
        return ARCHITECTURES.get(self.model_type, ModelArchitecture())

    @cached_property
    def layers(self) -> int:
        blocks = self.text_fields.get("layers_block_type")  # Nemotron-H may state only these.
        listed = len(blocks) if isinstance(blocks, list) else None
        if (layers := self.count("num_hidden_layers", listed)) > _MAX_LAYERS:
            raise UnsupportedModelError(f"num_hidden_layers in {self.label} must be {_MAX_LAYERS} or less")
        return layers

    @cached_property
    def hidden_size(self) -> int:
        return self.count("hidden_size")

    @cached_property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.count("num_key_value_heads", self.heads)

    @property
    def head_size(self) -> int:
        return self.count("head_dim", self.architecture.default_head_size or self.hidden_size // self.heads)

    @property
    def vocabulary_size(self) -> int:
        return self.count(self.first_key("vocab_size", "padded_vocab_size") or "vocab_size")

    def max_context(self, default: int | None = None) -> int:
        """The longest context.

        The architectures that Tercet's engine runs have one key for it. Training tools leave others behind.
        """
        if self.architecture.transformers_class and self.first_key(_CONTEXT_KEYS[0]):
            return self._scaled(self.count(_CONTEXT_KEYS[0]))
        return self.vllm_context(default)

    def vllm_context(self, default: int | None = None) -> int:
        """The longest context as vLLM derives it, from the keys of every family."""
        keys = [key for key in _CONTEXT_KEYS if self.text_fields.get(key) is not None]
        if self.text_fields.get("model_max_length") is not None:
            keys = ["model_max_length"]
        return self._scaled(min(map(self.count, keys)) if keys else self.count(_CONTEXT_KEYS[0], default))

    def _scaled(self, stated: int) -> int:
        """Linear and dynamic RoPE scaling extend the stated context."""
        scaled = [it for it in self._ropes if it.get("factor") and _rope_type(it) not in _PRESCALED_ROPE]
        if not scaled or "gemma3" in self.model_type:
            return stated
        return max(int(stated * ModelConfig(scaled[-1], self.label).number("factor")), 1)

    def default_context(self) -> int:
        """The context that is served without `maxContext`. LongRoPE does worse beyond its original one."""
        longest = self.max_context(UNSTATED_CONTEXT)
        if any(_rope_type(it) in ("longrope", "su") for it in self._ropes):
            return self.count("original_max_position_embeddings", longest)
        return longest

    @property
    def eos_tokens(self) -> list[int]:
        """The nested ones count only if the top level has none, as in transformers."""
        return eos_tokens(self.fields) or eos_tokens(self.text_fields)

    @property
    def tied_embeddings(self) -> bool:
        return bool(self.text_fields.get("tie_word_embeddings"))

    @property
    def quantization_settings(self) -> Mapping[str, Any]:
        settings = self.fields.get("quantization_config") or self.text_fields.get("quantization_config")
        return settings if isinstance(settings, dict) else {}

    @property
    def quantization(self) -> str | None:
        """The method by which the checkpoint is quantised, such as `fp8`."""
        if not (settings := self.quantization_settings):
            return None
        return str(settings.get("quant_algo") or settings.get("quant_method")).lower()

    @property
    def recurrent(self) -> str | None:
        """The layer type or the key which shows that a layer keeps a state in place of KV, as Mamba's do."""
        kinds = self.text_fields.get("layer_types")
        found = [kind for kind in _RECURRENT_LAYERS if isinstance(kinds, list) and kind in kinds]
        return next(iter(found), None) or self.first_key(*_RECURRENT_KEYS)

    def refuse_recurrent(self) -> None:
        if sign := self.recurrent:
            raise UnsupportedModelError(
                f"model_type {self.model_type!r} has layers with recurrent state ({sign}), which Tercet's "
                "own engine and KV format lack; engine: vllm serves it"
            )

    def with_section(self, section: object) -> "ModelConfig":
        """The language model's keys, overridden by those of one of their sections."""
        fields = {key: value for key, value in self.text_fields.items() if key not in _TEXT_SECTIONS}
        return ModelConfig(fields | (section if isinstance(section, dict) else {}), self.label)

    def first_key(self, *keys: str) -> str | None:
        """The first of these that is stated, and is not zero or empty."""
        return next((key for key in keys if self.text_fields.get(key)), None)

    def by_layer(self, key: str) -> list[Any]:
        """The value of a key that must be a list with an item for each layer. Draft layers may follow."""
        value = self.text_fields.get(key)
        if not isinstance(value, list) or len(value) < self.layers:
            raise UnsupportedModelError(f"{key} in {self.label} must be a list of {self.layers} layers")
        return value[: self.layers]

    def number(self, key: str, default: float | None = None) -> float:
        """The value of a key that must be a positive number."""
        value = default if self.text_fields.get(key) is None else self.text_fields[key]
        if value is None:
            raise MissingKeyError(key, self.label)
        if isinstance(value, list) and value and all(type(it) is int for it in value):
            raise UnsupportedModelError(f"{key} in {self.label} is a list, and Tercet knows only one value")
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

    def count_or_zero(self, *keys: str) -> int:
        """The value of the first of these keys that is stated."""
        return self.count(key) if (key := self.first_key(*keys)) else 0

    @property
    def _ropes(self) -> list[Mapping[str, Any]]:
        """The RoPE parameters, of which there may be a set for each kind of layer."""
        rope = self.text_fields.get(self.first_key("rope_scaling", "rope_parameters") or "")
        return (
            ([it for it in rope.values() if isinstance(it, dict)] or [rope]) if isinstance(rope, dict) else []
        )


class MissingKeyError(UnsupportedModelError):
    """A config lacks a key. It may still be valid, for an architecture that has other keys."""

    def __init__(self, key: str, label: str) -> None:
        super().__init__(f"there is no {key} in {label}")
        self.key = key


def _rope_type(rope: Mapping[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type"))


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


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
