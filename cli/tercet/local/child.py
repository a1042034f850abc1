"""Runs one process of the pool: starts it, relays its output, stops it, and reports how it ended."""

import asyncio
import signal
import sys
from asyncio.subprocess import Process
from contextlib import suppress

from tercet.local.processes import ProcessSpec
from tercet.local.spawn import send_signal, spawn, spawn_role
from tercet_core.errors import TercetError

_ERROR_PREFIX = "error: "


class ChildProcess:
    """A child of `tercet up`, which can be started again after it ends."""

    def __init__(self, spec: ProcessSpec, prestarted: Process | None = None) -> None:
        """`prestarted` is a running process of the same role that still waits for its settings."""
        self.spec = spec
        self._prestarted = prestarted
        self._process: Process | None = None
        self._errors: list[str] = []

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> None:
        self._errors = []
        spec, program, prestarted, self._prestarted = self.spec, self.spec.program, self._prestarted, None
        try:
            if program:
                self._process = await spawn(
                    "tercet.local.watchdog", program.command, {**program.env, **spec.env}
                )
            else:
                self._process = prestarted or await spawn_role(spec.role, spec.secret_variables, spec.env)
        except OSError as error:
            raise TercetError(f"cannot start {self.spec.name}: {error.strerror}") from None
        assert self._process.stdin
        if not program:
            self._process.stdin.write(self.spec.settings.to_json().encode() + b"\n")

    async def run(self) -> TercetError:
        """Relays the output until the process ends. Its `error:` lines are returned instead of printed."""
        assert self._process and self._process.stdin and self._process.stdout
        while not self._process.stdout.at_eof():
            with suppress(ValueError):  # A line past the limit is dropped.
                self._relay((await self._process.stdout.readline()).decode(errors="replace"))
        code = await self._process.wait()
        self._process.stdin.close()
        error = TercetError(f"{self.spec.name} {self._describe_end(code)}")
        error.exit_code = max(code, 1)
        return error

    async def stop(self, seconds: float) -> None:
        """Sends SIGTERM, and SIGKILL if the process still runs after `seconds`."""
        if self._process is None:
            return
        self.send(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), seconds)
        self.send(signal.SIGKILL)
        await self._process.wait()

    def send(self, number: signal.Signals) -> None:
        if self._process:
            send_signal(self._process, number)

    def _relay(self, line: str) -> None:
        if line.startswith(_ERROR_PREFIX):
            self._errors.append(line.removeprefix(_ERROR_PREFIX).strip())
        elif line:
            names_itself = self.spec.name == self.spec.role and not self.spec.program
            label = "" if names_itself else f"[{self.spec.name}] "
            with suppress(OSError):
                print(label + line.rstrip(), file=sys.stderr, flush=True)

    def _describe_end(self, code: int) -> str:
        if self._errors:
            return f"failed: {'; '.join(self._errors)}"
        if code == -signal.SIGKILL:
            return "was killed, by someone or for lack of memory"
        return f"ended on signal {-code}" if code < 0 else f"exited with code {code}"
