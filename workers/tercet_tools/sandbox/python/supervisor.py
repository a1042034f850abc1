"""The supervisor of one call: an unconfined process that starts the code, enforces limits, and cleans up.

It finishes without the launcher or the worker. If the worker dies, the call is cancelled.
"""

import marshal
import os
import select
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tercet_tools.sandbox import wire
from tercet_tools.sandbox.linux import libc, seccomp
from tercet_tools.sandbox.linux.tasks import TaskTracer, signal_error
from tercet_tools.sandbox.python import program, scratch
from tercet_tools.sandbox.python.confinement import PythonConfinement
from tercet_tools.sandbox.python.usage import STDERR, STDOUT, OutputBuffer, UsageMeter
from tercet_tools.sandbox.types import LimitName, SandboxError, SandboxLimits, SandboxResult

_MEASURE_SECONDS, _MAX_MEASURE_SECONDS = 0.02, 0.1
"""Between these bounds, the pause after a measurement is four times as long as the measurement."""
_FREEZE_EVERY = 5
"""Every fifth measurement freezes the code, which could otherwise hide a folder or a file by moving it."""
_PIPE_BYTES = 1 << 16


def serve(worker: socket.socket, confinement: PythonConfinement, parent: Path) -> None:
    with worker.makefile("rb") as stream:
        name, code = marshal.load(stream)
    worker.sendall(marshal.dumps(os.getpid()))
    report: tuple[object, ...] | str
    try:
        with scratch.fresh(parent / name) as folder:
            meter = UsageMeter(confinement.limits, parent / name, folder)
            report = tuple(_run(code, folder, confinement, meter, worker))
    except (OSError, SandboxError) as error:
        report = str(error)
    worker.sendall(marshal.dumps(report))
    worker.close()


def _run(
    code: str, folder: int, confinement: PythonConfinement, meter: UsageMeter, worker: socket.socket
) -> SandboxResult:
    libc.adopt_orphans()
    (stdout, child_stdout), (stderr, child_stderr) = os.pipe(), os.pipe()
    channel, child_channel = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if (first := os.fork()) == 0:
        channel.close()
        _become_program(code, folder, confinement, child_channel, child_stdout, child_stderr)
    tasks = TaskTracer(first, confinement.limits.processes)
    try:
        child_channel.close()
        os.close(child_stdout)
        os.close(child_stderr)
        listener = _wait_until_confined(channel)
        tasks.trace()
        monitor = _CallMonitor(confinement.limits, tasks, meter, {stdout: STDOUT, stderr: STDERR})
        channel.send(wire.READY)
        limit = monitor.wait(worker, listener)
    finally:
        tasks.kill()
    return monitor.result(limit)


def _become_program(
    code: str, folder: int, confinement: PythonConfinement, channel: socket.socket, stdout: int, stderr: int
) -> NoReturn:
    """The code runs only once this process is confined, is traced, and holds three descriptors."""
    try:
        try:
            os.fchdir(folder)
            confinement.enter(channel)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
        except BaseException as error:
            channel.send(f"the code cannot be confined: {error!r}".encode())
            raise
        channel.send(wire.READY)
        if channel.recv(16) == wire.READY:
            libc.close_from(3)
            program.run(code)
    finally:
        os._exit(1)


def _wait_until_confined(channel: socket.socket) -> int | None:
    """Returns the seccomp listener for the code's signals, if it has one."""
    message, listeners, *_ = socket.recv_fds(channel, 4096, 1)
    if listeners:
        message = channel.recv(4096)
    if message != wire.READY:
        raise SandboxError(message.decode() or "the code's process died before it was confined")
    return listeners[0] if listeners else None


class _CallMonitor:
    """Collects a running call's output, and measures the call until it ends or passes a limit."""

    def __init__(
        self, limits: SandboxLimits, tasks: TaskTracer, meter: UsageMeter, pipes: dict[int, int]
    ) -> None:
        self._limits, self._tasks, self._meter, self._pipes = limits, tasks, meter, pipes
        self._output = OutputBuffer(limits.output_bytes)
        self._measurements = 0
        self._poll = select.poll()
        self._wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, lambda *_: tasks.freeze())

    def wait(self, worker: socket.socket, listener: int | None) -> LimitName | None:
        for source in (worker.fileno(), listener, self._wakeup, *self._pipes):
            if source is not None:
                self._poll.register(source, select.POLLIN)
        deadline = time.monotonic() + self._limits.seconds
        next_measurement = time.monotonic() + _MEASURE_SECONDS
        while True:
            busy = self._tasks.handle_events()
            if self._tasks.exit_status is not None or self._tasks.limit or self._output.overflowed:
                return self._tasks.limit
            if (now := time.monotonic()) >= deadline:
                return "time"
            if now >= next_measurement:
                if limit := self._measure():
                    return limit
                took = time.monotonic() - now
                next_measurement = now + took + min(max(_MEASURE_SECONDS, 4 * took), _MAX_MEASURE_SECONDS)
                busy = True
            timeout_ms = 0 if busy else 1000 * (min(next_measurement, deadline) - now)
            for source, events in self._poll.poll(timeout_ms):
                if source == worker.fileno():
                    raise SandboxError("the call was stopped")
                if source == self._wakeup:
                    os.read(source, _PIPE_BYTES)
                elif not events & select.POLLIN:
                    self._poll.unregister(source)
                elif source in self._pipes:
                    self._read(source)
                else:
                    with suppress(OSError):  # The sender was interrupted or killed.
                        notification = seccomp.receive(source)
                        seccomp.reply(source, notification, signal_error(notification.int_argument(0)))

    def result(self, limit: LimitName | None) -> SandboxResult:
        """Call this after every task has ended."""
        for pipe in self._pipes:
            while self._read(pipe):
                pass
        status = self._tasks.exit_status
        assert status is not None
        if not limit:
            if self._output.overflowed:
                limit = "output"
            elif status == 1 and self._output.ends_in_memory_error():
                limit = "memory"
            elif self._meter.disk_is_full():
                limit = "disk"
        return SandboxResult(self._output.text(STDOUT), self._output.text(STDERR), status, limit)

    def _measure(self) -> LimitName | None:
        """A slow measurement freezes the code too, so the code gains nothing by slowing it."""
        self._measurements += 1
        if self._measurements % _FREEZE_EVERY == 0 or self._meter.unmeasured:
            self._tasks.freeze()
        signal.setitimer(signal.ITIMER_REAL, _MEASURE_SECONDS)
        try:
            return self._meter.exceeded(self._tasks.alive, self._tasks.vfork_children)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _read(self, pipe: int) -> bool:
        self._output.add(self._pipes[pipe], data := os.read(pipe, _PIPE_BYTES))
        return bool(data)
