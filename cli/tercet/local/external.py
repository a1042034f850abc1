"""Builds the command and environment of third-party servers, such as vLLM's, on one machine. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice

from tercet.local.spawn import inherited_by
from tercet_core.engines.driver import EngineDriver, WorkerCommand
from tercet_core.resources.accelerator import NVIDIA


@dataclass(frozen=True)
class ExternalProgram:
    """The command line and the complete environment of a program that is not Tercet."""

    command: tuple[str, ...]
    env: Mapping[str, str]


class ExternalServers:
    """Turns drivers' commands into programs, and gives each program GPUs of its own."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._inherited = inherited_by("server", environment)
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        self._gpus: Iterator[str] = map(str, count()) if visible is None else iter(visible.split(","))

    def program(self, driver: EngineDriver, command: WorkerCommand, key: str) -> ExternalProgram | None:
        """None if the driver's workers are Tercet's own. `key` is the API key that the gateway sends."""
        if (server := driver.http_server) is None:
            return None
        inherited = {name: it for name, it in self._inherited.items() if name not in server.network_variables}
        of_pool = {it.name: inherited[it.name] for it in driver.pool.spec.env if it.name in inherited}
        env = {**inherited, **command.env, **of_pool, **command.loopback_env, server.key_variable: key}
        if gpus := exclusive_gpus(driver):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(islice(self._gpus, gpus))
        return ExternalProgram((server.program, *command.args), env)


def exclusive_gpus(driver: EngineDriver) -> int:
    """How many NVIDIA GPUs each of the group's workers needs to itself."""
    on_nvidia = driver.accelerator.spec.scheduling.vendor == NVIDIA
    return driver.group.spec.devices if on_nvidia and driver.http_server else 0
