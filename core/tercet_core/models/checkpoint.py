"""The facts about a checkpoint that decide how a third-party server can divide and load it."""

import re
from collections.abc import Callable
from typing import Self

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig
from tercet_core.models.quantization import stored_weight_bytes
from tercet_core.settings.process import Settings

_MAX_METHOD_LENGTH = 63


class Checkpoint(Settings):
    """What a model's config says. A field is None if Tercet cannot find it there."""

    heads: int | None = None
    kv_heads: int | None = None
    """None also with latent attention or recurrent state, which vLLM divides by other rules."""
    layers: int | None = None
    dense: bool | None = None
    """True if nothing in its config speaks of experts."""
    stored_bytes: int | None = None
    quantization: str | None = None
    code_elsewhere: bool | None = None
    """True if its `auto_map` names code in another repository, as `owner/name--module.Class`."""

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        other_state = config.first_key("kv_lora_rank", "q_lora_rank") or config.recurrent
        return cls(
            heads=_stated(lambda: config.heads),
            kv_heads=None if other_state else _stated(lambda: config.kv_heads),
            layers=_stated(lambda: config.layers),
            dense=not re.search("expert|moe", str(config.fields), re.IGNORECASE),
            stored_bytes=stored_weight_bytes(config),
            quantization=config.quantization and config.quantization[:_MAX_METHOD_LENGTH],
            code_elsewhere="--" in str(config.fields.get("auto_map")) or None,
        )


def _stated(read: Callable[[], int]) -> int | None:
    try:
        return read()
    except UnsupportedModelError:
        return None
