"""Whether a model takes images."""

from pathlib import Path

from tercet_core.models.config import read_json

_VISION_KEYS = ("vision_config", "vision_encoder", "image_token_id", "image_token_index")


def takes_images(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    return any(part.get(key) is not None for part in _parts(config) for key in _VISION_KEYS)


def _parts(config: dict[str, object]) -> list[dict[str, object]]:
    """Models that also speak, such as Qwen Omni, have their vision one level down."""
    return [config, *(part for part in config.values() if isinstance(part, dict))]
