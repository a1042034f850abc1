"""Starting a child's process, and the gateway's ahead of time.

Every pool has one gateway, and it needs no settings to import its modules. So it does that on another core
while `tercet up` imports its own and reads the manifest. This module must stay quick to import.
"""

import asyncio
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Self

from tercet.common.signals import exit_on_stop_signals, stop_signals
from tercet.local.environment import inherited_by
from tercet_core.runtime.logs import FORMAT_VARIABLE

_MAX_LINE_BYTES = 2**20


async def spawn(module: str, arguments: Sequence[str], env: Mapping[str, str]) -> Process:
    """In a session of its own, so that Ctrl-C reaches only the supervisor, which stops roles in order."""
    return await asyncio.create_subprocess_exec(
        # -P: a file in the current folder must not stand in for a module.
        *(sys.executable, "-P", "-m", module, *arguments),
        env=env,
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT,
        start_new_session=True,
        limit=_MAX_LINE_BYTES,
    )


async def spawn_role(role: str, secrets: Collection[str] = ()) -> Process:
    """It waits for its settings on standard input. `secrets` name the variables of its Secrets."""
    env = {FORMAT_VARIABLE: "text", **inherited_by(role, os.environ, secrets)}
    return await spawn("tercet", ("run", role, "--supervised"), env)


def send_signal(process: Process, number: signal.Signals) -> None:
    # Process.send_signal may reap the child behind asyncio's back, which then logs a warning.
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


class PrestartedGateway:
    """A context manager that starts the gateway's process, and ends it unless a supervisor has taken it."""

    def __enter__(self) -> Self:
        self._runner = asyncio.Runner()
        self._environment = dict(os.environ)
        self._gateway: Process | None = None
        deferred: list[int] = []  # Until there is a process for their handler to end.
        for number in stop_signals():
            signal.signal(number, lambda received, _: deferred.append(received))
        with suppress(OSError):  # The supervisor tries again, and explains.
            self._gateway = self._runner.run(spawn_role("gateway"))
        exit_on_stop_signals(self.kill_gateway)
        if deferred:
            signal.raise_signal(deferred[0])
        return self

    def kill_gateway(self) -> None:
        """For a signal handler, which cannot run the loop."""
        if self._gateway:
            logging.getLogger("asyncio").disabled = True  # It would warn that its child was reaped here.
            send_signal(self._gateway, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(self._gateway.pid, 0)

    def __exit__(self, *_: object) -> None:
        self._discard()
        self._runner.close()

    def run(self, supervise: Callable[[Process | None], Coroutine[None, None, None]]) -> None:
        """Like `asyncio.run`, on the loop that has the gateway's pipes.

        `supervise` gets no process if the pool has changed the environment, which only a new one can have.
        """
        if os.environ != self._environment:
            self._discard()
        try:
            self._runner.run(supervise(self._gateway))
        finally:
            self._gateway = None
            self._runner.close()

    def _discard(self) -> None:
        gateway, self._gateway = self._gateway, None
        if gateway:
            send_signal(gateway, signal.SIGKILL)
            self._runner.run(gateway.communicate())
