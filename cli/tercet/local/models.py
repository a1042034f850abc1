"""Checks that a pool's workers can start and will fit on this machine, and then downloads its models."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil

from tercet.local.external import exclusive_gpus
from tercet.local.hardware import nvidia_gpus
from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.registry import enabled_drivers
from tercet_core.errors import TercetError
from tercet_core.models.files import fetch_model, weight_files
from tercet_core.models.sizing import RUNTIME_BYTES
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool
from tercet_core.runtime.host import require_memory
from tercet_core.settings.process import ModelSettings


def fetch_models(pool: InferencePool, accelerators: Accelerators) -> list[Path]:
    """Downloads the weights once for all processes, and only if they will fit. Returns their folders."""
    drivers = enabled_drivers(pool, accelerators)
    _require_programs(drivers)
    _require_gpus(drivers)
    models = [model.to_settings() for model in pool.spec.models]
    configs = [fetch_model(model, weights=False) for model in models]
    workers = sum(it.group.spec.initial_replicas * it.local_memory(configs) for it in drivers)
    require_memory(workers + RUNTIME_BYTES)
    return [_fetch_weights(model) for model in models]


def _require_programs(drivers: Sequence[EngineDriver]) -> None:
    for driver in drivers:
        if (server := driver.http_server) and shutil.which(server.program) is None:
            raise TercetError(
                f"the pool has engine: {driver.group.engine}, but there is no `{server.program}` on the "
                f"PATH; install {server.packages}, in an environment of their own if you like, and add its "
                "bin folder to the PATH"
            )


def _require_gpus(drivers: Sequence[EngineDriver]) -> None:
    wanted = sum(it.group.spec.initial_replicas * exclusive_gpus(it) for it in drivers)
    if wanted and wanted > (found := nvidia_gpus()):
        raise TercetError(
            f"each server needs GPUs of its own, {wanted} in all, and this machine has {found}; "
            "lower devices or replicas, or set prefill.replicas to 0"
        )


def _fetch_weights(model: ModelSettings) -> Path:
    folder = fetch_model(model, weights=True, progress=True)
    weight_files(folder)
    return folder.absolute()


def discard_partial_downloads() -> None:
    """Deletes this process's unfinished downloads. The hub's client would never resume or remove them."""
    for file in psutil.Process().open_files():
        if file.path.endswith(".incomplete"):
            Path(file.path).unlink(missing_ok=True)
