"""Reads a model's default sampling from `generation_config.json`. It applies where a request sets none."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tercet_core.errors import UnsupportedModelError


class _GenerationConfig(BaseModel):
    """The fields of `generation_config.json` that bear on sampling."""

    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)


def sampling_defaults(config: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Keyed by the fields of `SamplingParams`. `do_sample: false` means greedy, as in transformers."""
    try:
        defaults = _GenerationConfig.model_validate(config).model_dump(exclude_none=True)
    except ValidationError as error:
        first = error.errors()[0]
        message = f"{first['loc'][0]} in the generation_config.json of {owner} is wrong: {first['msg']}"
        raise UnsupportedModelError(message) from None
    if not defaults.pop("do_sample", True):
        defaults["temperature"] = 0.0
    if "top_k" in defaults:
        defaults["top_k"] = max(defaults["top_k"], 0)
    return defaults
