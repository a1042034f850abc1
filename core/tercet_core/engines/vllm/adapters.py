"""The arguments that make a vLLM server hold a model's LoRA adapters."""

import json
from collections.abc import Sequence

from tercet_core.engines.vllm.config import VllmConfig
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.errors import FieldError
from tercet_core.models.adapters import MAX_RANK, LocalAdapter
from tercet_core.resources.pool import ModelSpec

_RANKS = (8, 16, 32, 64, 128, 256, 320, MAX_RANK)
"""The values that `--max-lora-rank` takes."""
_ADAPTERS_IN_A_BATCH = 8
"""vLLM reserves device memory for each. By default it has room for one, and the others' requests wait."""


def check_adapters(model: ModelSpec, config: VllmConfig) -> None:
    if model.adapters and config.on_cpu and _slots(model, config) <= len(model.adapters):
        raise FieldError(
            (*config.group.path, "vllm", "args"),
            f"on a CPU, --max-loras must be above the number of adapters, {len(model.adapters)}, or the "
            "model's own requests would get one of them",
            "remove it",
        )
    for index, adapter in enumerate(model.adapters):
        if adapter.name == model.name:
            path = ("spec", "models", 0, "adapters", index, "name")
            raise FieldError(path, "is the name of the model itself", "give the adapter another")


def adapter_arguments(
    model: ModelSpec, fetched: Sequence[LocalAdapter], base: VllmIdentity, config: VllmConfig
) -> list[str]:
    """Each adapter's name in vLLM is an identity of its own. vLLM keys its KV by that, and so do gateways."""
    if not model.adapters:
        return []
    modules = []
    for adapter, files in zip(model.adapters, fetched, strict=True):
        identity = base.model_copy(update={"name": adapter.name, "adapter": adapter.version})
        modules.append(json.dumps({"name": identity.to_name(), "path": str(files.folder)}))
    rank = next(rank for rank in _RANKS if all(files.rank <= rank for files in fetched))
    in_batch = _slots(model, config)
    return [
        *("--lora-modules", *modules),
        "--enable-lora",
        f"--max-lora-rank={rank}",
        f"--max-loras={in_batch}",
        f"--max-cpu-loras={max(len(modules), in_batch)}",
    ]


def _slots(model: ModelSpec, config: VllmConfig) -> int:
    """`--max-loras`. On a CPU the last slot must stay empty.

    There vLLM applies that slot to requests for the model itself, when they share a batch with an adapter's.
    """
    if isinstance(given := config.options.get("--max-loras"), int):
        return given
    return len(model.adapters) + 1 if config.on_cpu else min(len(model.adapters), _ADAPTERS_IN_A_BATCH)
