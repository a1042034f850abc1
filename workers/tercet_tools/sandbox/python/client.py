"""The worker's side of the sandbox. It keeps a launcher running, and sends it one socket for each call."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

from tercet_tools.sandbox import wire
from tercet_tools.sandbox.python import scratch as folders
from tercet_tools.sandbox.types import SandboxError, SandboxLimits, SandboxResult

NEWEST_ABI = 6
"""The newest Landlock version that is used. A later one is treated as this."""

_GRACE_SECONDS = 30
"""How long a launcher may take to start, or a supervisor to clean up after a call."""

_BOOT = """\
import ast, sys
import_root, *settings = ast.literal_eval(sys.argv[1])
own, sys.path = sys.path, [import_root, *sys.path]
from tercet_tools.sandbox.python.launcher import main
sys.path = own
main(*settings)
"""


class Sandbox:
    """Runs untrusted Python code. Create it before gRPC starts, and use it from one event loop."""

    def __init__(self, limits: SandboxLimits, scratch: Path | None = None) -> None:
        """`scratch` is the parent of the calls' folders."""
        self.limits = limits
        self._scratch = (scratch or Path(tempfile.gettempdir())).resolve()
        self._launcher: _LauncherProcess | None = None
        self._calls: set[socket.socket] = set()
        self.unavailable: str | None = None
        """Why code cannot be confined here."""
        try:
            self._start()
        except (OSError, SandboxError) as error:
            self.unavailable = str(error)
            self.close()

    async def run(self, code: str) -> SandboxResult:
        """When this returns or is cancelled, the call's processes and its folder are gone."""
        try:
            for _ in range(2):
                if (launcher := self._launcher) is None:
                    raise SandboxError(self.unavailable or "the sandbox is closed")
                if messages := await self._call(launcher, code):
                    return _parse_result(messages)
                # No supervisor took the call, so the code has not run.
                if self._launcher is launcher:
                    launcher.kill()
                    self._launcher = _LauncherProcess(self.limits, self._scratch)
        except OSError as error:
            raise SandboxError(f"the sandbox failed: {error!r}") from error
        raise SandboxError("the sandbox's launcher takes no calls")

    def close(self) -> None:
        """Calls in progress raise `SandboxError`."""
        for call in self._calls:
            call.shutdown(socket.SHUT_WR)
        launcher, self._launcher = self._launcher, None
        if launcher:
            launcher.stop()

    def _start(self) -> None:
        """Starts the launcher and makes a trial call, since a container may block what the kernel offers."""
        if sys.platform != "linux":
            raise SandboxError(f"the sandbox needs Linux with Landlock, and this is {sys.platform}")
        self._scratch.mkdir(parents=True, exist_ok=True)
        self._launcher = _LauncherProcess(self.limits, self._scratch)
        self._launcher.wait_until_ready()
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as messages:
            with theirs:
                self._launcher.send_call(theirs)
            ours.settimeout(_GRACE_SECONDS)
            ours.sendall(marshal.dumps((folders.new_name(), "")))
            trial = _parse_result(wire.unpack(messages.read()))
        if trial.exit_status and not trial.limit:
            raise SandboxError(f"Python does not run confined: status {trial.exit_status} {trial.stderr}")

    async def _call(self, launcher: "_LauncherProcess", code: str) -> list[Any]:
        """Returns the supervisor's messages: none, its pid, or its pid and its result."""
        name, received = folders.new_name(), bytearray()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            self._calls.add(ours)
            try:
                async with asyncio.timeout(self.limits.seconds + _GRACE_SECONDS):
                    with suppress(ConnectionError):
                        with theirs:
                            await launcher.send_call_when_free(theirs)
                        await asyncio.get_running_loop().sock_sendall(ours, marshal.dumps((name, code)))
                    await _read_until_closed(ours, received)
            except asyncio.CancelledError:
                ours.shutdown(socket.SHUT_WR)
                with suppress(TimeoutError):
                    await asyncio.wait_for(_read_until_closed(ours, received), _GRACE_SECONDS)
                raise
            except TimeoutError:
                if len(messages := wire.unpack(received)) == 1:
                    os.kill(messages[0], signal.SIGKILL)  # Its socket is open, so the pid is still its own.
            finally:
                self._calls.discard(ours)
                if len(messages := wire.unpack(received)) == 1:
                    await asyncio.to_thread(folders.remove, self._scratch / name)
        return messages


class _LauncherProcess:
    """The worker's handle on a launcher.

    Starting one beside gRPC is safe: `Popen` uses vfork here, which runs none of gRPC's fork handlers.
    """

    def __init__(self, limits: SandboxLimits, scratch: Path) -> None:
        import_root = str(Path(__file__).parents[3])  # An isolated Python may not find this package.
        settings = ascii((import_root, astuple(limits), str(scratch), NEWEST_ABI))
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-X", "utf8", "-c", _BOOT, settings],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )
        self._control.setblocking(False)

    def wait_until_ready(self) -> None:
        self._control.settimeout(_GRACE_SECONDS)
        if (message := self._control.recv(4096)) != wire.READY:
            raise SandboxError(message.decode(errors="replace") or "the sandbox's launcher did not start")
        self._control.setblocking(False)

    def send_call(self, call: socket.socket) -> None:
        if self._control.fileno() < 0:
            raise BrokenPipeError
        socket.send_fds(self._control, [b"call"], [call.fileno()])

    async def send_call_when_free(self, call: socket.socket) -> None:
        while True:
            with suppress(BlockingIOError):
                return self.send_call(call)
            await asyncio.sleep(0.01)

    def stop(self) -> None:
        """Lets the launcher exit, which it does after its last supervisor."""
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self.kill()

    def kill(self) -> None:
        """Kills only the launcher. Its supervisors finish their calls."""
        self._control.close()
        self._process.kill()
        self._process.wait()


async def _read_until_closed(call: socket.socket, received: bytearray) -> None:
    with suppress(ConnectionError):
        while piece := await asyncio.get_running_loop().sock_recv(call, 1 << 16):
            received += piece


def _parse_result(messages: list[Any]) -> SandboxResult:
    if len(messages) < 2:
        raise SandboxError("the process that watched the call died")
    if isinstance(messages[1], str):
        raise SandboxError(messages[1])
    return SandboxResult(*messages[1])
