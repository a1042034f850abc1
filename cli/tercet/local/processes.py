"""Plans a pool's processes on one machine: their names, ports, threads and settings. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tercet.local.external import ExternalProgram, external_program
from tercet.local.gpus import assign_gpus
from tercet_core.engines.driver import EngineDriver, ModelFacts, ModelSizes, WorkerPlacement
from tercet_core.engines.registry import enabled_drivers
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pod import EnvVar
from tercet_core.resources.pool import InferencePool
from tercet_core.roles import gateway_settings, tool_settings
from tercet_core.runtime.sockets import WILDCARDS
from tercet_core.settings.process import (
    CredentialSettings,
    GatewaySettings,
    StaticWorkers,
    ToolSettings,
    WorkerSettings,
)

LOOPBACK = "127.0.0.1"
DRAIN_SECONDS = 5.0
"""The drain time unless the manifest sets one. It is shorter than a pod's, because a user is waiting."""


@dataclass(frozen=True)
class ApiOptions:
    """The address and API keys of the gateway. Every other port stays on loopback."""

    host: str = LOOPBACK
    port: int = 0
    keys: Path | None = None


@dataclass(frozen=True)
class ProcessSpec:
    """One process of the pool, and its settings."""

    name: str
    role: str
    settings: GatewaySettings | WorkerSettings | ToolSettings
    program: ExternalProgram | None = None
    """What to run instead of `tercet run ROLE`. `settings` then only records its ports and threads."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables that only this process gets."""
    rank: int = 0
    """Its place in a replica of several processes. Only the first takes requests."""

    @property
    def secret_variables(self) -> list[str]:
        servers = self.settings.servers if isinstance(self.settings, ToolSettings) else ()
        return [name for server in servers for name in server.secret_variables]


@dataclass(frozen=True)
class ProcessPlan:
    """All the processes of a pool."""

    gateway: ProcessSpec
    workers: list[ProcessSpec]

    @property
    def processes(self) -> list[ProcessSpec]:
        return [self.gateway, *self.workers]


def connect_address(host: str) -> str:
    """An address at which this machine reaches a server that listens on `host`."""
    return LOOPBACK if host in WILDCARDS else host


def cold_dir(state_dir: Path, group: str) -> Path:
    """The cold tier, which the workers of one group share."""
    return state_dir / "kv" / group


def packed_dir(state_dir: Path) -> Path:
    return state_dir / "weights"


def commands_dir(state_dir: Path) -> Path:
    return state_dir / "mcp"


def plan_processes(
    pool: InferencePool,
    accelerators: Accelerators,
    *,
    api: ApiOptions,
    secret: str,
    free_ports: Iterator[int],
    cpus: int,
    state_dir: Path,
    model_facts: ModelFacts,
    sizes: ModelSizes = (),
    environment: Mapping[str, str] | None = None,
    protected: Sequence[Path] = (),
    gpus: int = 0,
    plugin_dir: Path | None = None,
) -> ProcessPlan:
    """There is one gateway whatever its `replicas`, since there is one port.

    `environment` is what third-party servers inherit. `protected` are paths that no MCP command may reach.
    """
    drain = {} if "drain_timeout" in pool.spec.model_fields_set else {"drain_seconds": DRAIN_SECONDS}
    common = {"trust": CredentialSettings(secret=secret), **drain}
    pods = list(_pods(enabled_drivers(pool, accelerators), free_ports))
    drivers = [pod.driver for pod in pods]
    shares = share_cpus([driver.group.spec.threads for driver in drivers], cpus)
    workers = []
    for (driver, name, rank, extra_port), threads, env in zip(
        pods, shares, assign_gpus(drivers, gpus, environment or {}), strict=True
    ):
        role, port = driver.group.role, next(free_ports)
        placement = WorkerPlacement(
            LOOPBACK,
            port,
            extra_port=extra_port,
            threads=threads,
            cold_dir=cold_dir(state_dir, driver.group.name),
            packed_dir=packed_dir(state_dir),
            model_facts=model_facts,
            plugin_dir=plugin_dir,
            runtime_prefix=f"{plugin_dir}/{port}-" if plugin_dir else None,
        )
        command = driver.command(placement, sizes)
        # A third-party server has its metrics on the port of its API.
        settings = command.settings or WorkerSettings(
            pool=pool.metadata.name, models=(), role=role, port=port, metrics_port=port, threads=threads
        )
        program = external_program(driver, placement, command, environment or {}, key=secret, rank=rank)
        workers.append(ProcessSpec(name, role, settings.model_copy(update=common), program, env, rank))
    folders = {"commands_dir": commands_dir(state_dir), "protected_paths": tuple(protected)}
    for name in _names("tools", pool.spec.tools.initial_replicas if pool.spec.tools else 0):
        ports = {it: next(free_ports) for it in ("port", "mcp_port", "metrics_port")}
        tools = tool_settings(pool, host=LOOPBACK).model_copy(update={**ports, **folders, **common})
        workers.append(ProcessSpec(name, "tools", tools))
    addresses = StaticWorkers(**{role: _addresses(workers, role) for role in pool.spec.scalable()})
    gateway = gateway_settings(pool, host=api.host, workers=addresses, keys_dir=None)
    own = {"port": api.port, "keys_dir": api.keys, "metrics_host": LOOPBACK, "metrics_port": next(free_ports)}
    own["ipv6"] = False  # Behind NAT, a machine may still have a public IPv6 address. `--host ::` opens it.
    return ProcessPlan(ProcessSpec("gateway", "gateway", gateway.model_copy(update=own | common)), workers)


class _Pod(NamedTuple):
    """A worker's process, which on a cluster would be a pod."""

    driver: EngineDriver
    name: str
    rank: int
    extra_port: int


def _pods(drivers: Sequence[EngineDriver], free_ports: Iterator[int]) -> Iterator[_Pod]:
    for driver in drivers:
        for replica in _names(driver.group.name, driver.group.spec.initial_replicas):
            extra_port = _first_of_run(free_ports, driver.extra_ports)
            for rank in range(driver.group.spec.nodes):
                yield _Pod(driver, f"{replica}.{rank}" if rank else replica, rank, extra_port)


def _first_of_run(ports: Iterator[int], count: int) -> int:
    """Takes ports until the last `count` are consecutive."""
    first = last = next(ports)
    while last - first + 1 < count:
        port = next(ports)
        first, last = first if port == last + 1 else port, port
    return first


def _names(group: str, replicas: int) -> list[str]:
    return [group] if replicas == 1 else [f"{group}-{index}" for index in range(replicas)]


def _addresses(workers: Sequence[ProcessSpec], role: str) -> tuple[str, ...]:
    return tuple(f"{LOOPBACK}:{it.settings.port}" for it in workers if it.role == role and not it.rank)


def share_cpus(asked: Sequence[int | None], cpus: int) -> list[int]:
    """Each worker's threads. Workers that ask for none split the remaining CPUs as evenly as they can."""
    left, sharers = cpus - sum(filter(None, asked)), asked.count(None)
    shares = (max((left + index) // sharers, 1) for index in range(sharers))
    return [threads or next(shares) for threads in asked]


def pool_environment(variables: Sequence[EnvVar], inherited: Mapping[str, str]) -> dict[str, str]:
    """The pool's variables, with `$(NAME)` and `$$` expanded as the kubelet does.

    There are no Secrets or ConfigMaps here, so a variable with `valueFrom` keeps the value it inherits.
    """
    values: dict[str, str] = {}
    for variable in variables:
        if variable.value_from is None:
            values[variable.name] = _expand(variable.value or "", values)
        elif variable.name in inherited:
            values[variable.name] = inherited[variable.name]
    return values


def _expand(text: str, values: Mapping[str, str]) -> str:
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[0] == "$$" else values.get(match[1], match[0]), text
    )
