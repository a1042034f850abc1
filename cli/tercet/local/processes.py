"""Which processes a pool has on one machine, and what each is told. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tercet.local.external import ExternalProgram, ExternalServers
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pod import EnvVar
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.scaling import ScalableRole
from tercet_core.roles.gateway import accelerator_for, gateway_settings, worker_settings
from tercet_core.roles.tools import tool_settings
from tercet_core.settings.process import (
    WORKER_ROLES,
    CredentialSettings,
    GatewaySettings,
    StaticWorkers,
    ToolSettings,
    WorkerRole,
    WorkerSettings,
)

LOOPBACK = "127.0.0.1"
DRAIN_SECONDS = 5.0
"""Unless the manifest sets `drainTimeout`. Less than a pod gets, since someone waits at the terminal."""


@dataclass(frozen=True)
class ApiOptions:
    """Where the API is served, and to whom. All else stays on loopback."""

    host: str = LOOPBACK
    port: int = 0
    keys: Path | None = None


def connect_address(host: str) -> str:
    """An address at which this machine reaches a server that listens on `host`."""
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


@dataclass(frozen=True)
class ProcessSpec:
    name: str
    role: str
    settings: GatewaySettings | WorkerSettings | ToolSettings
    program: ExternalProgram | None = None
    """What to run instead of Tercet's own role. `settings` then only describes it."""

    @property
    def secret_variables(self) -> list[str]:
        servers = self.settings.servers if isinstance(self.settings, ToolSettings) else ()
        return [name for server in servers for name in server.secret_variables]


@dataclass(frozen=True)
class ProcessPlan:
    gateway: ProcessSpec
    workers: list[ProcessSpec]

    @property
    def members(self) -> list[ProcessSpec]:
        return [self.gateway, *self.workers]


def replicas(pool: InferencePool, role: ScalableRole) -> int:
    if (spec := pool.spec.scalable().get(role)) is None:
        return 0
    return 1 if spec.replicas is None else spec.replicas


def cold_dir(state_dir: Path, role: WorkerRole) -> Path:
    return state_dir / "kv" / role


def packed_dir(state_dir: Path) -> Path:
    return state_dir / "weights"


def commands_dir(state_dir: Path) -> Path:
    return state_dir / "mcp"


def plan_processes(
    pool: InferencePool,
    accelerators: Mapping[str, AcceleratorClass],
    *,
    front: ApiOptions,
    secret: str,
    free_ports: Iterator[int],
    cpus: int,
    state_dir: Path,
    vllm: ExternalServers | None = None,
    protected: Sequence[Path] = (),
) -> ProcessPlan:
    """There is one gateway whatever its `replicas`, since there is one port. A role has one cold tier.

    `protected` are the paths that no MCP command may reach.
    """
    slots = [(role, index) for role in WORKER_ROLES for index in range(replicas(pool, role))]
    shares = share_cpus([pool.spec.workers(role).threads for role, _ in slots], cpus)
    drain = {} if "drain_timeout" in pool.spec.model_fields_set else {"drain_seconds": DRAIN_SECONDS}
    shared = {"trust": CredentialSettings(secret=secret), **drain}
    workers = []
    for (role, index), threads in zip(slots, shares, strict=True):
        port, second_port, program = next(free_ports), next(free_ports), None
        own = {"threads": threads, **shared}
        if vllm:  # It serves its metrics beside its API, which leaves a port for NIXL's side channel.
            settings = WorkerSettings(
                pool=pool.metadata.name, models=(), role=role, host=LOOPBACK, port=port, metrics_port=port
            ).model_copy(update=own)
            program = vllm.program(pool, accelerators, settings, side_channel_port=second_port)
        else:
            settings = worker_settings(
                pool,
                role,
                accelerator_for(pool, role, accelerators),
                host=LOOPBACK,
                port=port,
                metrics_port=second_port,
                cold_dir=cold_dir(state_dir, role),
                packed_dir=packed_dir(state_dir),
            ).model_copy(update=own)
        workers.append(ProcessSpec(_name(pool, role, index), role, settings, program))
    for index in range(replicas(pool, "tools")):
        tools = tool_settings(
            pool,
            host=LOOPBACK,
            port=next(free_ports),
            mcp_port=next(free_ports),
            metrics_port=next(free_ports),
        )
        tools = tools.model_copy(
            update={"commands_dir": commands_dir(state_dir), "protected_paths": tuple(protected)}
        )
        workers.append(ProcessSpec(_name(pool, "tools", index), "tools", tools.model_copy(update=shared)))
    addresses = StaticWorkers(**{role: _addresses(workers, role) for role in pool.spec.scalable()})
    gateway = gateway_settings(
        pool,
        host=front.host,
        workers=addresses,
        keys_dir=None,
        port=front.port,
        metrics_port=next(free_ports),
    ).model_copy(update={"keys_dir": front.keys, "metrics_host": LOOPBACK, **shared})
    return ProcessPlan(ProcessSpec("gateway", "gateway", gateway), workers)


def _name(pool: InferencePool, role: ScalableRole, index: int) -> str:
    return role if replicas(pool, role) == 1 else f"{role}-{index}"


def _addresses(workers: Sequence[ProcessSpec], role: ScalableRole) -> tuple[str, ...]:
    return tuple(f"{LOOPBACK}:{worker.settings.port}" for worker in workers if worker.role == role)


def share_cpus(asked: Sequence[int | None], cpus: int) -> list[int]:
    """Those that name no thread count split what the others leave, and the last get any odd CPUs."""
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
