"""Entry points by role, for the operator's renderers until they use drivers."""

from collections.abc import Mapping
from pathlib import Path

from tercet_core.engines.driver import WorkerCommand, WorkerPlacement
from tercet_core.engines.group import worker_group
from tercet_core.engines.registry import driver_for, validate_workers
from tercet_core.engines.tercet.driver import BUILTIN_BACKENDS, TercetDriver
from tercet_core.engines.vllm import offloading
from tercet_core.engines.vllm.config import VllmConfig
from tercet_core.engines.vllm.driver import VllmDriver
from tercet_core.models.sizing import ModelSize
from tercet_core.resources.accelerator import AcceleratorClass, find_accelerator
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.scaling import ScalableRole
from tercet_core.settings.process import GRPC_PORT, WorkerRole, WorkerSettings

OWN_BACKENDS = BUILTIN_BACKENDS
PROGRAM = "vllm"
ADDRESS_VARIABLES = ("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST")
_Classes = Mapping[str, AcceleratorClass]


def accelerator_for(pool: InferencePool, role: ScalableRole, classes: _Classes) -> AcceleratorClass:
    return find_accelerator(classes, pool.spec.scalable()[role].accelerator, ("spec", role))


def worker_settings(
    pool: InferencePool,
    role: WorkerRole,
    accelerator: AcceleratorClass,
    *,
    host: str,
    cold_dir: Path | None = None,
    packed_dir: Path | None = None,
) -> WorkerSettings:
    group = worker_group(pool.spec, role)
    driver = TercetDriver(pool, group, {group.spec.accelerator: accelerator})
    if group.enabled:
        driver._validate_backend()
    return driver._settings(WorkerPlacement(host, GRPC_PORT, cold_dir=cold_dir, packed_dir=packed_dir))


def vllm_command(
    pool: InferencePool, role: WorkerRole, classes: _Classes, *, host: str, port: int, size: ModelSize | None
) -> WorkerCommand:
    driver = driver_for(pool, worker_group(pool.spec, role), classes)
    driver.validate([size])
    return driver.command(WorkerPlacement(host, port), [size])


def vllm_config(pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass) -> VllmConfig:
    group = worker_group(pool.spec, role)
    return VllmDriver(pool, group, {group.spec.accelerator: accelerator})._config


def host_memory(
    pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass, size: ModelSize | None
) -> int:
    group = worker_group(pool.spec, role)
    return VllmDriver(pool, group, {group.spec.accelerator: accelerator}).host_memory([size])


def warm_bytes(pool: InferencePool, role: WorkerRole) -> int:
    return offloading.warm_bytes(worker_group(pool.spec, role))


def check_pair(pool: InferencePool, classes: _Classes) -> None:
    validate_workers(pool, classes, [None])
