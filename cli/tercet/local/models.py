"""A pool's models on this machine: whether they will fit, and then their files."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import psutil

from tercet.local.external import NVIDIA, ExternalServers
from tercet.local.hardware import nvidia_gpus
from tercet.local.processes import LOOPBACK, replicas
from tercet_core.engines.vllm.command import PROGRAM, host_memory
from tercet_core.errors import TercetError, UnsupportedModelError
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model, weight_files
from tercet_core.models.sizing import RUNTIME_BYTES, ModelSize, plan_memory
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool
from tercet_core.roles.gateway import accelerator_for, worker_settings
from tercet_core.runtime.host import require_memory
from tercet_core.settings.process import WORKER_ROLES, ModelSettings


def fetch_models(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> list[Path]:
    """The models' folders. Weights are downloaded once for all processes, and only if they will fit."""
    if pool.spec.engine == "vllm":
        return [_fetch_for_vllm(pool, accelerators)]
    roles = [
        worker_settings(pool, role, accelerator_for(pool, role, accelerators), host=LOOPBACK)
        for role in WORKER_ROLES
        if replicas(pool, role)
    ]
    models = roles[0].models
    shapes = [read_shape(fetch_model(model, weights=False)) for model in models]
    workers = sum(replicas(pool, each.role) * plan_memory(each, shapes).total_bytes for each in roles)
    require_memory(workers + RUNTIME_BYTES)
    return [_fetch_weights(model) for model in models]


def vllm_servers(pool: InferencePool, folder: Path) -> ExternalServers | None:
    """`folder` has the files of the pool's first model."""
    return (
        ExternalServers(folder.absolute(), _size(folder), os.environ) if pool.spec.engine == "vllm" else None
    )


def _fetch_for_vllm(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> Path:
    if shutil.which(PROGRAM) is None:
        raise TercetError(
            f"the pool has engine: vllm, but there is no `{PROGRAM}` on the PATH; install vllm and nixl, "
            "in an environment of their own if you like, and add its bin folder to the PATH"
        )
    _require_gpus(pool, accelerators)
    (spec,) = pool.spec.models
    model = ModelSettings(name=spec.name, source=spec.source, revision=spec.revision)
    size = _size(fetch_model(model, weights=False))
    servers = sum(
        replicas(pool, role) * host_memory(pool, role, accelerator_for(pool, role, accelerators), size)
        for role in WORKER_ROLES
    )
    require_memory(servers + RUNTIME_BYTES)
    return _fetch_weights(model)


def _require_gpus(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> None:
    wanted = sum(
        replicas(pool, role) * pool.spec.workers(role).devices
        for role in WORKER_ROLES
        if accelerator_for(pool, role, accelerators).spec.scheduling.resource_name == NVIDIA
    )
    if wanted and wanted > (found := nvidia_gpus()):
        raise TercetError(
            f"each vLLM server needs GPUs of its own, {wanted} in all, and this machine has {found}; "
            "lower devices or replicas, or set prefill.replicas to 0"
        )


def _size(folder: Path) -> ModelSize | None:
    """None for an architecture that only vLLM knows."""
    try:
        return ModelSize.of(read_shape(folder))
    except UnsupportedModelError:
        return None


def _fetch_weights(model: ModelSettings) -> Path:
    folder = fetch_model(model, weights=True, progress=True)
    weight_files(folder)
    return folder


def discard_partial_downloads() -> None:
    """The hub's client never resumes another process's file, so ours would take up the disk for good."""
    for file in psutil.Process().open_files():
        if file.path.endswith(".incomplete"):
            Path(file.path).unlink(missing_ok=True)
