"""Builds the command and environment of third-party servers, such as vLLM's, on one machine. No I/O."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tercet.local.spawn import inherited_by
from tercet_core.engines.driver import (
    LEADER_VARIABLE,
    RANK_VARIABLE,
    EngineDriver,
    WorkerCommand,
    WorkerPlacement,
)


@dataclass(frozen=True)
class ExternalProgram:
    """The command line and the complete environment of a program that is not Tercet."""

    command: tuple[str, ...]
    env: Mapping[str, str]


def external_program(
    driver: EngineDriver,
    placement: WorkerPlacement,
    command: WorkerCommand,
    environment: Mapping[str, str],
    *,
    key: str,
    rank: int,
) -> ExternalProgram | None:
    """None if the driver's workers are Tercet's own. `key` is the API key that the gateway sends."""
    if (server := driver.http_server) is None:
        return None
    inherited = inherited_by("server", environment)
    inherited = {name: it for name, it in inherited.items() if name not in server.network_variables}
    of_pool = {it.name: inherited[it.name] for it in driver.pool.spec.env if it.name in inherited}
    env = {**inherited, **command.env, **of_pool, **command.loopback_env, server.key_variable: key}
    if driver.group.spec.nodes > 1:
        env |= {RANK_VARIABLE: str(rank), LEADER_VARIABLE: placement.host}
    launcher = (
        (sys.executable, str(placement.plugin_dir / server.plugin_package)) if placement.plugin_dir else ()
    )
    return ExternalProgram((*launcher, server.program, *command.args), env)
