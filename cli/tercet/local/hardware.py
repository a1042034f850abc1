"""Whether this machine has a pool's hardware, and the same pool for a machine that has only CPUs.

Node labels mean nothing here: any NVIDIA GPU serves any NVIDIA class, and any CPU serves a class of CPUs.
"""

import os
import subprocess
from collections.abc import Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import takewhile

from tercet.local.external import NVIDIA
from tercet_core.errors import MissingBackendError, TercetError
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import HotTierSpec, InferencePool, WorkerSpec
from tercet_core.roles.gateway import PYTORCH_BACKENDS, accelerator_for, active_roles
from tercet_core.settings.process import WORKER_ROLES, EngineName

_DRIVER_SECONDS = 30


def require_hardware(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> None:
    roles = active_roles(pool, accelerators)
    lacking = [
        f"{accelerator.metadata.name} for {role} ({why})"
        for role, accelerator in roles
        if (why := _lack(accelerator, pool.spec.workers(role).devices if pool.spec.engine == "vllm" else 1))
    ]
    if lacking:
        raise TercetError(f"this machine lacks {' and '.join(lacking)}; add --cpu to run on the CPU anyway")
    for role, accelerator in roles if pool.spec.engine == "tercet" else ():
        if accelerator.spec.scheduling.backend in PYTORCH_BACKENDS and find_spec("torch") is None:
            raise MissingBackendError(
                f"{role} on {accelerator.metadata.name} needs PyTorch; install tercet[torch], or add --cpu"
            )


def on_cpu(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> InferencePool:
    """Every role on the class `cpu`, without the settings that were chosen for other hardware."""
    spec = pool.spec
    update: dict[str, object] = {
        role: _role_on_cpu(spec.workers(role), accelerator_for(pool, role, accelerators), spec.engine)
        for role in WORKER_ROLES
    }
    update["tools"] = spec.tools and spec.tools.model_copy(update={"accelerator": "cpu"})
    update["models"] = [
        model.model_copy(update={"weights": "auto"}) if model.weights == "fp8" else model
        for model in spec.models
    ]
    update["vllm"] = spec.vllm and spec.vllm.model_copy(update={"block_size": None, "transfer": None})
    return pool.model_copy(update={"spec": spec.model_copy(update=update)})


def _role_on_cpu(spec: WorkerSpec, accelerator: AcceleratorClass, engine: EngineName) -> WorkerSpec:
    hot = HotTierSpec() if accelerator.spec.scheduling.resource_name else spec.kv_cache.hot
    warm = None if engine == "vllm" else spec.kv_cache.warm  # vLLM offloads only from a GPU.
    kv_cache = spec.kv_cache.model_copy(update={"hot": hot, "warm": warm, "format": "auto"})
    return spec.model_copy(update={"accelerator": "cpu", "devices": 1, "kv_cache": kv_cache, "vllm": None})


def _lack(accelerator: AcceleratorClass, devices: int) -> str | None:
    """Another vendor's device cannot be looked for, so its back end stands for it."""
    scheduling = accelerator.spec.scheduling
    if scheduling.resource_name == NVIDIA or scheduling.backend == "torch-cuda":
        found = nvidia_gpus()
        if found < devices:
            return f"{devices} NVIDIA GPUs wanted, {found} found" if found else "no NVIDIA GPU found"
    elif scheduling.needs_vendor_image and not _is_installed(scheduling.backend):
        return f"its vendor's back end {scheduling.backend} is not installed"
    return None


def _is_installed(backend: str) -> bool:
    from tercet_workers.backends.discovery import GROUP  # It brings NumPy, which would slow every start.

    return backend in entry_points(group=GROUP).names


def nvidia_gpus() -> int:
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, timeout=_DRIVER_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    present = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    # CUDA stops at the first entry that names no device.
    named = takewhile(lambda entry: entry.strip() and not entry.startswith("-"), visible.split(","))
    return min(present, len(list(named)))
