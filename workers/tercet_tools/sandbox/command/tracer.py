"""Runs an MCP command confined, on Linux.

The supervisor stays outside the confinement and traces every process of the command. The kernel kills it when
the worker dies, and kills those processes when it dies.
"""

import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tercet_tools.sandbox import wire
from tercet_tools.sandbox.command.confinement import CommandConfinement
from tercet_tools.sandbox.linux import libc
from tercet_tools.sandbox.linux.tasks import TaskTracer
from tercet_tools.sandbox.types import ConfinementUnavailableError, SandboxError

MAX_TASKS = 2048
"""Processes and threads of one command."""


def run_confined(confinement: CommandConfinement, worker_pid: int, execute: Callable[[], NoReturn]) -> int:
    """Returns the command's exit status, once none of its processes is left."""
    libc.drop_privileges()
    libc.adopt_orphans()
    channel, child_channel = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if (first := os.fork()) == 0:
        channel.close()
        _enter_and_run(confinement, child_channel, execute)
    child_channel.close()
    tasks = TaskTracer(first, MAX_TASKS)
    try:
        try:
            # Landlock knows the command's folder in /proc by an inode, which lasts while it is open.
            os.open(f"/proc/{first}", os.O_PATH)
            channel.send(wire.READY)
            message, listeners, *_ = socket.recv_fds(channel, 4096, 1)
            if not listeners:
                raise SandboxError(message.decode() or "its process died before it was confined")
            tasks.trace()
        except SandboxError as error:
            raise ConfinementUnavailableError(str(error)) from None
        libc.die_with_parent()
        if os.getppid() != worker_pid:
            return 1
        channel.send(wire.READY)
        return _supervise(tasks, first, confinement, listeners[0])
    finally:
        channel.close()
        tasks.kill()


def _enter_and_run(
    confinement: CommandConfinement, channel: socket.socket, execute: Callable[[], NoReturn]
) -> NoReturn:
    """The command runs only once this process is confined and traced."""
    try:
        channel.recv(16)
        try:
            socket.send_fds(channel, [wire.READY], [confinement.enter()])
        except OSError as error:
            channel.send(f"the kernel refuses its filters ({error.strerror})".encode())
            raise
        if channel.recv(16) == wire.READY:
            libc.close_from(3)
            execute()
    finally:
        os._exit(1)


def _supervise(tasks: TaskTracer, first: int, confinement: CommandConfinement, listener: int) -> int:
    wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    poll = select.poll()
    for source in (wakeup, listener):
        poll.register(source, select.POLLIN)
    while True:
        busy = tasks.handle_events()
        if tasks.exit_status is not None:
            return tasks.exit_status
        if tasks.limit:
            raise SandboxError(f"it reached the limit on {tasks.limit}")
        for source, events in poll.poll(0 if busy else None):
            if source == wakeup:
                if signal.SIGTERM in os.read(wakeup, 4096):
                    os.killpg(first, signal.SIGTERM)
            elif events & select.POLLIN:
                with suppress(OSError):  # The caller was interrupted or killed.
                    confinement.handle_notification(listener)
            else:
                poll.unregister(source)
