"""A pool's vLLM servers on one machine: what each is started with. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from tercet.local.environment import inherited_by
from tercet_core.engines.vllm.command import (
    ADDRESS_VARIABLES,
    KEY_VARIABLE,
    PROGRAM,
    loopback_environment,
    vllm_command,
)
from tercet_core.models.sizing import ModelSize
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool
from tercet_core.roles.gateway import accelerator_for
from tercet_core.settings.process import WorkerSettings

NVIDIA = "nvidia.com/gpu"
_FIXED = (*ADDRESS_VARIABLES, "VLLM_NIXL_SIDE_CHANNEL_PORT", "UCX_NET_DEVICES", "UCX_TLS", KEY_VARIABLE)
"""Values for these are meant for a cluster's network, and another key would shut the gateway out."""


@dataclass(frozen=True)
class ExternalProgram:
    command: tuple[str, ...]
    env: Mapping[str, str]
    """All of it."""


class ExternalServers:
    """Each server that it is asked for gets GPUs of its own."""

    def __init__(self, folder: Path, size: ModelSize | None, inherited: Mapping[str, str]) -> None:
        self._folder = folder
        self._size = size
        self._inherited = {
            name: value for name, value in inherited_by("vllm", inherited).items() if name not in _FIXED
        }
        visible = inherited.get("CUDA_VISIBLE_DEVICES")
        self._gpus: Iterator[str] = map(str, count()) if visible is None else iter(visible.split(","))

    def program(
        self,
        pool: InferencePool,
        accelerators: Mapping[str, AcceleratorClass],
        settings: WorkerSettings,
        side_channel_port: int,
    ) -> ExternalProgram:
        role = settings.role
        resource = accelerator_for(pool, role, accelerators).spec.scheduling.resource_name
        spec = pool.spec.workers(role)
        # The ranks of one server share its threads.
        threads = spec.threads or max((settings.threads or 1) // spec.devices, 1)
        update: dict[str, object] = {role: spec.model_copy(update={"threads": threads})}
        command = vllm_command(
            pool.model_copy(update={"spec": pool.spec.model_copy(update=update)}),
            role,
            accelerators,
            host=settings.host,
            port=settings.port,
            side_channel_port=side_channel_port,
            folder=str(self._folder),
            size=self._size,
        )
        env = {**self._inherited, **command.env}
        env |= {it.name: self._inherited[it.name] for it in pool.spec.env if it.name in self._inherited}
        env |= loopback_environment(on_cpu=resource is None)
        env[KEY_VARIABLE] = settings.trust.secret or ""
        if resource == NVIDIA:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(islice(self._gpus, spec.devices))
        return ExternalProgram((PROGRAM, *command.args), env)
