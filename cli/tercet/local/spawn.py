"""Starts child processes, each with only the credentials that it needs, and the gateway's ahead of time.

Every pool has one gateway, which needs no settings to import its modules. It does that on another core while
`tercet up` imports its own and reads the manifest. So this module must stay quick to import.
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
from tercet_core.runtime.logs import FORMAT_VARIABLE

_MAX_LINE_BYTES = 2**20
_SECRET_PREFIX = "TERCET_SECRET_"
_CLIENT_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "VLLM_API_KEY")
"""A shell that talks to the pool has a tenant's key in one of these."""
_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def inherited_by(role: str, environment: Mapping[str, str], secrets: Collection[str] = ()) -> dict[str, str]:
    """The environment without credentials that the role does not use. `secrets` names those that it does."""
    unused = (*_CLIENT_KEYS, *(_HUB_TOKENS if role == "tools" else ()))
    return {
        name: value
        for name, value in environment.items()
        if name in secrets or not (name in unused or name.startswith(_SECRET_PREFIX))
    }


async def spawn(module: str, arguments: Sequence[str], env: Mapping[str, str]) -> Process:
    """Starts a module in a new session, so that Ctrl-C reaches only the supervisor."""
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


async def spawn_role(
    role: str, secrets: Collection[str] = (), own: Mapping[str, str] | None = None
) -> Process:
    """Starts `tercet run ROLE`, which waits for its settings on standard input."""
    env = {FORMAT_VARIABLE: "text", **inherited_by(role, os.environ, secrets), **(own or {})}
    return await spawn("tercet", ("run", role, "--supervised"), env)


def send_signal(process: Process, number: signal.Signals) -> None:
    # Process.send_signal may reap the child behind asyncio's back, which then logs a warning.
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


class PrestartedGateway:
    """Starts the gateway's process early, and kills it on exit unless a supervisor has taken it over."""

    def __enter__(self) -> Self:
        self._runner = asyncio.Runner()
        self._environment = dict(os.environ)
        self._gateway: Process | None = None
        deferred: list[int] = []  # Signals wait until there is a process for their handler to kill.
        for number in stop_signals():
            signal.signal(number, lambda received, _: deferred.append(received))
        with suppress(OSError):  # The supervisor tries again, and explains.
            self._gateway = self._runner.run(spawn_role("gateway"))
        exit_on_stop_signals(self.kill_gateway)
        if deferred:
            signal.raise_signal(deferred[0])
        return self

    def kill_gateway(self) -> None:
        """Kills and reaps the gateway without the event loop, which a signal handler cannot run."""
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

        `supervise` gets no process if the pool's `env` has changed the environment since the gateway started.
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
