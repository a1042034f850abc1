"""Checks that this machine has a pool's hardware, and moves a pool to the CPU for `--cpu`.

Node labels mean nothing here: any NVIDIA GPU serves any NVIDIA class, and any CPU serves a class of CPUs.
"""

import os
import subprocess
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import takewhile

from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.group import with_group_specs, worker_groups
from tercet_core.engines.registry import DRIVERS, drivers_for, enabled_drivers
from tercet_core.errors import MissingBackendError, TercetError
from tercet_core.resources.accelerator import NVIDIA, PYTORCH_BACKENDS, Accelerators
from tercet_core.resources.pool import HotTierSpec, InferencePool, WorkerSpec

_NVIDIA_SMI_SECONDS = 30


def require_hardware(pool: InferencePool, accelerators: Accelerators) -> None:
    drivers = enabled_drivers(pool, accelerators)
    lacking = [
        f"{it.group.spec.accelerator} for {it.group.name} ({why})" for it in drivers if (why := _missing(it))
    ]
    if lacking:
        raise TercetError(f"this machine lacks {' and '.join(lacking)}; add --cpu to run on the CPU anyway")
    for driver in drivers:
        if driver.builtin_backend in PYTORCH_BACKENDS and find_spec("torch") is None:
            raise MissingBackendError(
                f"{driver.group.name} on {driver.group.spec.accelerator} needs PyTorch; "
                "install tercet[torch], or add --cpu"
            )


def on_cpu(pool: InferencePool, accelerators: Accelerators) -> InferencePool:
    """The pool with every role on the class `cpu`, without the settings that suit only other hardware."""
    specs = {driver.group.name: _group_on_cpu(driver) for driver in drivers_for(pool, accelerators)}
    pool = with_group_specs(pool, specs)
    for engine in {group.engine for group in worker_groups(pool.spec)}:
        pool = DRIVERS[engine].adapt_to_cpu(pool)
    tools = pool.spec.tools and pool.spec.tools.model_copy(update={"accelerator": "cpu"})
    return pool.model_copy(update={"spec": pool.spec.model_copy(update={"tools": tools})})


def _group_on_cpu(driver: EngineDriver) -> WorkerSpec:
    spec = driver.group.spec
    hot = HotTierSpec() if driver.accelerator.spec.scheduling.vendor else spec.kv_cache.hot
    kv_cache = spec.kv_cache.model_copy(update={"hot": hot, "format": "auto"})
    one_rank = {"devices": 1, "nodes": 1, "parallelism": None}
    return spec.model_copy(update={"accelerator": "cpu", "kv_cache": kv_cache, **one_rank})


def _missing(driver: EngineDriver) -> str | None:
    """Why the group cannot run here, if so. A vendor's device counts as present if its back end is."""
    scheduling = driver.accelerator.spec.scheduling
    if scheduling.vendor == NVIDIA or scheduling.backend == "torch-cuda":
        spec = driver.group.spec  # NCCL refuses two ranks of one replica on one GPU.
        wanted, found = spec.devices * spec.nodes if driver.http_server else 1, nvidia_gpus()
        if found < wanted:
            return f"{wanted} NVIDIA GPUs wanted, {found} found" if found else "no NVIDIA GPU found"
    elif scheduling.needs_vendor_image and not _is_installed(scheduling.backend):
        return f"its vendor's back end {scheduling.backend} is not installed"
    return None


def _is_installed(backend: str) -> bool:
    from tercet_workers.backends.discovery import GROUP  # It imports NumPy, which is slow.

    return backend in entry_points(group=GROUP).names


def nvidia_gpus() -> int:
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, timeout=_NVIDIA_SMI_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    present = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    # CUDA stops at the first entry that names no device.
    named = takewhile(lambda entry: entry.strip() and not entry.startswith("-"), visible.split(","))
    return min(present, len(list(named)))
