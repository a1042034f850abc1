"""The supervisor of one MCP command: a process that the worker starts, and that starts the command.

The command inherits its three streams, so no message passes through it. It ends when the command does.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from tercet_tools.sandbox.command import installation
from tercet_tools.sandbox.command.spec import ENV_PREFIX, NOT_STARTED, CommandSpec
from tercet_tools.sandbox.types import ConfinementUnavailableError, SandboxError

_POLL_SECONDS = 0.1


def main(text: str) -> None:
    """If the command cannot be started, the last line of standard error says why."""
    spec = CommandSpec(**json.loads(text))
    given = {name: value for name, value in os.environ.items() if name.startswith(ENV_PREFIX)}
    env = {name.removeprefix(ENV_PREFIX): value for name, value in given.items()}
    try:
        arguments = installation.locate(spec.arguments, env)
        if spec.confinement != "none":
            try:
                sys.exit(_run_confined(spec, arguments, env))
            except ConfinementUnavailableError as error:
                if spec.confinement == "required":
                    waiver = "set confinement: preferred to run it unconfined here"
                    raise SandboxError(f"it cannot be confined: {error}; {waiver}") from None
                print(f"it runs unconfined: {error}", file=sys.stderr, flush=True)
        _run_unconfined(spec.worker_pid, partial(_execute, spec.folder, arguments, env))
    except (OSError, SandboxError) as error:
        _fail(error)


def _run_confined(spec: CommandSpec, arguments: list[str], env: dict[str, str]) -> int:
    if sys.platform != "linux":
        raise ConfinementUnavailableError(f"that needs Linux with Landlock, and this is {sys.platform}")
    # These modules bind functions that only Linux has.
    from tercet_tools.sandbox.command.confinement import CommandConfinement
    from tercet_tools.sandbox.command.tracer import run_confined

    confinement = CommandConfinement(spec, arguments, env)
    return run_confined(confinement, spec.worker_pid, partial(_execute, spec.folder, arguments, env))


def _run_unconfined(worker_pid: int, execute: Callable[[], NoReturn]) -> None:
    """Works on any Unix. The command shares this process's group, which ends with it or with the worker."""
    if (first := os.fork()) == 0:
        execute()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while os.getppid() == worker_pid and not os.waitpid(first, os.WNOHANG)[0]:
        time.sleep(_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _execute(folder: str, arguments: list[str], env: dict[str, str]) -> NoReturn:
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that.
            signal.signal(number, signal.SIG_DFL)
        os.chdir(folder)
        with suppress(FileExistsError):
            Path(".tmp").mkdir()
        os.execve(arguments[0], arguments, env)
    except OSError as error:
        _fail(error)


def _fail(error: OSError | SandboxError) -> NoReturn:
    reason = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"{NOT_STARTED}{reason}", file=sys.stderr, flush=True)
    os._exit(127)
