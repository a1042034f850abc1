"""Reads the keys of `config.json` that are not positive numbers, for deriving a `ModelShape`."""

from collections.abc import Sequence

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig


def flag(config: ModelConfig, key: str) -> bool:
    """False if the key is absent or null."""
    value = config.fields.get(key)
    if not isinstance(value, bool | None):
        raise UnsupportedModelError(f"{key} in config.json must be true or false, not {value!r}")
    return bool(value)


def whole_number(config: ModelConfig, key: str, default: int) -> int:
    """Like `ModelConfig.count`, but it may be 0."""
    value = config.fields.get(key)
    return default if value is None else 0 if value == 0 else config.count(key)


def per_layer(config: ModelConfig, key: str, allowed: Sequence[object]) -> list[object] | None:
    """A list with an entry for each layer, or None if the key is absent."""
    if (values := config.fields.get(key)) is None:
        return None
    if not isinstance(values, list) or len(values) < config.layers or any(it not in allowed for it in values):
        choices = " or ".join(map(str, allowed))
        raise UnsupportedModelError(f"{key} in config.json must list {choices} for each layer")
    return values[: config.layers]
