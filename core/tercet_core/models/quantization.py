"""Works out from `quantization_config` how each part of a checkpoint is stored, and so what it weighs.

Families name their modules differently, so a listed module is put in a part by the words in its name. A part
has one format: that of most of its layers. The patterns in a config are never run.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig
from tercet_core.models.dimensions import ModelDimensions


class WeightFormat(NamedTuple):
    """A number format, and the bytes of one weight with its share of the scales."""

    name: str
    size: float


BF16, FP8, INT8 = WeightFormat("bf16", 2), WeightFormat("fp8", 1), WeightFormat("int8", 1)
NVFP4, MXFP4 = WeightFormat("fp4", 0.5 + 1 / 16), WeightFormat("fp4", 0.5 + 1 / 32)
INT4 = WeightFormat("int4", 0.5 + 2 / 128)

_BY_WORD = {"mxfp4": MXFP4, "fp4": NVFP4, "fp8": FP8, "int8": INT8, "int4": INT4, "w4a8_awq": INT4}
_UNQUANTIZED_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_PARTS = {
    "": re.compile(r"norm|indexer|router|gate$|bias|conv|vis(ion|ual)|mtp"),
    "shared": re.compile(r"shared?_expert"),
    "experts": re.compile(r"experts"),
    "attention": re.compile(r"attn|attention|mixer\.(in|out|[qkvo])_proj"),
    "mlp": re.compile(r"mlp|ffn|feed_forward|mixer\.(up|down)_proj"),
}
"""The first that matches a module's name is its part. Those of the first entry are too small to count."""
_LAYER_NUMBER = re.compile(r"layers\.([0-9]+)")


class WeightFormats(NamedTuple):
    """The format of each part of a model. Embeddings always keep 16 bits."""

    attention: WeightFormat
    mlp: WeightFormat
    shared: WeightFormat
    """The shared experts and the routers."""
    experts: WeightFormat

    @classmethod
    def all(cls, each: WeightFormat) -> Self:
        return cls(each, each, each, each)

    @classmethod
    def stored(cls, model: ModelDimensions) -> Self:
        """Raises UnsupportedModelError for a method that it does not know."""
        if not (settings := model.quantization_settings):
            return cls.all(BF16)
        if isinstance(mixed := settings.get("quantized_layers"), dict):
            listed = {name: _format(it) for name, it in mixed.items()}
            rest = FP8 if settings.get("quant_method") == "fp8" else BF16
            formats = dict.fromkeys(cls._fields, rest) | _by_part(model, listed)
        else:
            lists = (it for key in _UNQUANTIZED_KEYS if isinstance(it := settings.get(key), list))
            listed = {str(name): BF16 for names in lists for name in names}
            formats = dict.fromkeys(cls._fields, _format(settings)) | _by_part(model, listed)
        if model.text_fields.get("expert_dtype") == "fp4" and formats["experts"].name != "fp4":
            formats["experts"] = MXFP4
        return cls(**formats)

    def common_parts(self, model: ModelDimensions) -> list[tuple[int, WeightFormat]]:
        """The parameters of the parts that every token uses, each with its format."""
        return [
            (model.attention_parameters, self.attention),
            (model.mlp_parameters, self.mlp),
            (model.experts.shared_parameters, self.shared),
        ]

    def total_bytes(self, model: ModelDimensions) -> int:
        parts = [(model.experts.routed_parameters, self.experts), (model.embedding_parameters, BF16)]
        return round(sum(count * each.size for count, each in [*self.common_parts(model), *parts]))


def stored_weight_bytes(config: ModelConfig) -> int | None:
    """The bytes of the language model's weights as stored, and as vLLM holds them, to a few percent.

    None if the architecture or the quantisation method is not known.
    """
    with suppress(UnsupportedModelError):
        model = ModelDimensions(config.fields)
        return WeightFormats.stored(model).total_bytes(model)
    return None


def _by_part(model: ModelDimensions, listed: Mapping[str, WeightFormat]) -> dict[str, WeightFormat]:
    """The format of each part that is listed for most of its layers, by their numbers or by a wildcard."""
    found: set[tuple[str, WeightFormat, str]] = set()
    for name, each in listed.items():
        part = next((part for part, words in _PARTS.items() if words.search(name)), "")
        found.add((part, each, number[1] if (number := _LAYER_NUMBER.search(name)) else "*"))
    experts = model.experts.layers
    layers = {
        "attention": model.mixing_layers,
        "mlp": model.mlp_layers,
        "shared": experts,
        "experts": experts,
    }
    votes = Counter[tuple[str, WeightFormat]]()
    for part, each, layer in sorted(it for it in found if it[0]):
        votes[part, each] += layers[part] if layer == "*" else 1
    return {part: each for (part, each), count in reversed(votes.most_common()) if 2 * count > layers[part]}


def _format(settings: Any) -> WeightFormat:
    """The format that a `quantization_config`, or one of its `quantized_layers`, states."""
    fields = settings if isinstance(settings, dict) else {}
    method = str(fields.get("quant_algo") or fields.get("quant_method")).lower()
    if named := next((each for word, each in _BY_WORD.items() if word in method), None):
        return named
    groups = fields.get("config_groups")  # As compressed-tensors writes it. AWQ and GPTQ have no groups.
    schemes = (
        [it.get("weights") for it in groups.values() if isinstance(it, dict)]
        if isinstance(groups, dict)
        else []
    )
    formats = [_scheme_format(it) for it in schemes or [fields] if isinstance(it, dict)]
    if not (known := [it for it in formats if it]):
        raise UnsupportedModelError(f"it is quantised with {method}, whose sizes Tercet does not know")
    return min(known, key=lambda it: it.size)


def _scheme_format(scheme: Mapping[str, Any]) -> WeightFormat | None:
    bits, group = scheme.get("num_bits") or scheme.get("bits"), scheme.get("group_size")
    floating = scheme.get("type") == "float"
    if bits == 8:
        return FP8 if floating else INT8
    if bits != 4:
        return None
    if floating:
        return MXFP4 if group == 32 else NVFP4
    return WeightFormat("int4", 0.5 + 2 / group) if isinstance(group, int) and group >= 16 else INT4
