"""Finds a LoRA adapter's files, as PEFT saves them, and checks its config."""

import shutil
from pathlib import Path
from typing import NamedTuple

from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.config import read_json
from tercet_core.models.files import fetch_files
from tercet_core.settings.process import ModelSettings

MAX_RANK = 512
_CONFIG, _WEIGHTS = _FILES = "adapter_config.json", "adapter_model.safetensors"
_UNSUPPORTED = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_bdlora",
    "use_qalora",
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq")
"""With these values of `init_lora_weights`, the adapter was trained on altered weights of its model."""


class LocalAdapter(NamedTuple):
    """An adapter's folder, as its worker sees it, and the largest rank of its matrices."""

    folder: Path
    rank: int


def fetch_adapter(adapter: ModelSettings, *, weights: bool = True) -> LocalAdapter:
    """This may download."""
    names = _FILES if weights else (_CONFIG,)
    folder = fetch_files(adapter, names)
    for name in names:
        if not (folder / name).is_file():
            raise ModelNotFoundError(
                f"{adapter.source} has no {name}, so it is not a LoRA adapter in PEFT's form"
            )
    return LocalAdapter(folder, _rank(read_json(folder / _CONFIG), adapter.source))


def copy_adapter(adapter: ModelSettings, target: Path) -> None:
    folder = fetch_adapter(adapter).folder
    target.mkdir(exist_ok=True)
    for name in _FILES:
        shutil.copyfile(folder / name, target / name)


def _rank(config: dict[str, object], source: str) -> int:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise UnsupportedModelError(
            f"the adapter {source} has peft_type {str(kind)[:40]}; only LORA is supported"
        )
    used = [name for name in _UNSUPPORTED if config.get(name)] + ["bias"] * (
        config.get("bias", "none") != "none"
    )
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        used.append(f"init_lora_weights {str(start)[:40]}")
    if used:
        raise UnsupportedModelError(
            f"the adapter {source} uses {used[0]}, which is not supported; merge it into the model"
        )
    pattern = config.get("rank_pattern") or {}
    given = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else [pattern])]
    ranks = [rank for rank in given if type(rank) is int and 1 <= rank <= MAX_RANK]
    if len(ranks) < len(given):
        raise UnsupportedModelError(
            f"r and rank_pattern of the adapter {source} must be ranks from 1 to {MAX_RANK}"
        )
    return max(ranks)
