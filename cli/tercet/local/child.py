"""One role as a child process: start it, pass on what it prints, stop it, and say how it ended."""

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
    def __init__(self, member: ProcessSpec, waiting: Process | None = None) -> None:
        """`waiting` is a process of its role that has had no settings yet."""
        self.member = member
        self._waiting = waiting
        self._process: Process | None = None
        self._errors: list[str] = []

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> None:
        self._errors = []
        program, waiting, self._waiting = self.member.program, self._waiting, None
        try:
            if program:
                self._process = await spawn("tercet.local.watchdog", program.command, program.env)
            else:
                self._process = waiting or await spawn_role(self.member.role, self.member.secret_variables)
        except OSError as error:
            raise TercetError(f"cannot start {self.member.name}: {error.strerror}") from None
        assert self._process.stdin
        if not program:
            self._process.stdin.write(self.member.settings.to_json().encode() + b"\n")

    async def run(self) -> TercetError:
        """Passes on its output until it ends. Its last words are returned instead, to be said only once."""
        assert self._process and self._process.stdin and self._process.stdout
        while not self._process.stdout.at_eof():
            with suppress(ValueError):  # A line past the limit is dropped.
                self._pass_on((await self._process.stdout.readline()).decode(errors="replace"))
        code = await self._process.wait()
        self._process.stdin.close()
        error = TercetError(f"{self.member.name} {self._describe_end(code)}")
        error.exit_code = max(code, 1)
        return error

    async def stop(self, seconds: float) -> None:
        """SIGTERM, and SIGKILL if it is still there after `seconds`."""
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

    def _pass_on(self, line: str) -> None:
        if line.startswith(_ERROR_PREFIX):
            self._errors.append(line.removeprefix(_ERROR_PREFIX).strip())
        elif line:
            names_itself = self.member.name == self.member.role and not self.member.program
            label = "" if names_itself else f"[{self.member.name}] "
            with suppress(OSError):
                print(label + line.rstrip(), file=sys.stderr, flush=True)

    def _describe_end(self, code: int) -> str:
        if self._errors:
            return f"failed: {'; '.join(self._errors)}"
        if code == -signal.SIGKILL:
            return "was killed, by someone or for lack of memory"
        return f"ended on signal {-code}" if code < 0 else f"exited with code {code}"
