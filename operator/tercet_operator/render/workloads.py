"""A pool's workloads: its worker groups, its tool workers and its gateways. Each is one Deployment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.group import WorkerGroup, worker_groups
from tercet_core.engines.registry import DRIVERS, drivers_for
from tercet_core.errors import FieldPath
from tercet_core.resources.accelerator import AcceleratorClass, find_accelerator
from tercet_core.resources.pool import InferencePool, PoolSpec, WorkerSpec
from tercet_core.resources.role import RoleSpec
from tercet_core.resources.tools import ToolsSpec
from tercet_operator.kube.names import Role

Accelerators = Mapping[str, AcceleratorClass]


@dataclass(frozen=True)
class Workload:
    """One Deployment of a pool, with the section of the spec that describes it."""

    pool: InferencePool
    name: str
    role: Role
    """Also the name of its main container."""
    spec: RoleSpec
    path: FieldPath

    @classmethod
    def of_group(cls, pool: InferencePool, group: WorkerGroup) -> Self:
        return cls(pool, group.name, group.role, group.spec, group.path)

    @classmethod
    def of_role(cls, pool: InferencePool, role: Role, spec: RoleSpec) -> Self:
        return cls(pool, role, role, spec, ("spec", role))


def scalable_workloads(spec: PoolSpec) -> dict[str, WorkerSpec | ToolsSpec]:
    """The specs of the worker groups and the tool workers. Each has `accelerator` and `autoscale`."""
    groups = {group.name: group.spec for group in worker_groups(spec)}
    return {**groups, **({"tools": spec.tools} if spec.tools else {})}


def workload_accelerators(pool: InferencePool, accelerators: Accelerators) -> dict[str, AcceleratorClass]:
    """The class of each workload but the gateway. Raises a FieldError if one is unknown."""
    classes = {driver.group.name: driver.accelerator for driver in drivers_for(pool, accelerators)}
    if pool.spec.tools:
        classes["tools"] = find_accelerator(accelerators, pool.spec.tools.accelerator, ("spec", "tools"))
    return classes


def engine_drivers(pool: InferencePool) -> list[type[EngineDriver]]:
    """The driver class of each worker group, for facts that do not depend on hardware."""
    return [DRIVERS[group.engine] for group in worker_groups(pool.spec)]


def needs_tls_proxy(pool: InferencePool) -> bool:
    """Whether some workers are third-party servers, which get mutual TLS from a sidecar."""
    return any(driver.http_server for driver in engine_drivers(pool))
