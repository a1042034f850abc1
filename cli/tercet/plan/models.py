"""Resolves `--model` to a model's config. Presets need no network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings

DEFAULT_CONTEXT = 131_072
"""Assumed for a model whose config states no context."""


def _llama(layers: int, hidden: int, mlp: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
    }


_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "vocab_size": 129_280,
    "max_position_embeddings": 163_840,
    "quantization_config": {"quant_method": "fp8"},
}
PRESETS = {
    "llama-3.1-8b": ("meta-llama/Llama-3.1-8B-Instruct", _llama(32, 4096, 14_336)),
    "llama-3.1-70b": ("meta-llama/Llama-3.1-70B-Instruct", _llama(80, 8192, 28_672)),
    "llama-3.1-405b": ("meta-llama/Llama-3.1-405B-Instruct", _llama(126, 16_384, 53_248)),
    "deepseek-r1": ("deepseek-ai/DeepSeek-R1", _DEEPSEEK),
}


@dataclass(frozen=True)
class PlannedModel:
    """The model that `--model` names."""

    name: str
    source: str
    """The value for `source` in a manifest."""
    config: ModelDimensions

    @property
    def stored_as(self) -> str:
        """The checkpoint's quantisation method, or `bf16` if it has none."""
        return self.config.quantization or "bf16"

    @property
    def context(self) -> int:
        return self.config.max_context(DEFAULT_CONTEXT)

    @property
    def runs_on_tercet(self) -> bool:
        """On a GPU. Not with a window, for which that engine holds more KV than is planned."""
        try:
            derive_shape(self.config)
        except UnsupportedModelError:
            return False
        return all((it.kv.window or self.context) >= self.context for it in self.config.attention)


def load_model(given: str) -> PlannedModel:
    for name, (source, fields) in PRESETS.items():
        if given.lower() in (name, source.lower()):
            return PlannedModel(name, source, ModelDimensions(fields))
    try:
        folder = fetch_model(ModelSettings(name=given, source=given), weights=False)
    except ModelNotFoundError as error:
        raise ModelNotFoundError(f"{error}. The presets are {', '.join(PRESETS)}") from None
    source = str(folder.absolute()) if folder == Path(given).expanduser() else given
    model = PlannedModel(Path(source).name, source, ModelDimensions.read(folder))
    try:
        model.config.check()
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"cannot plan for {given}: {error}") from None
    return model
