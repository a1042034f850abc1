"""A small, long-lived interpreter that forks a supervisor for each call.

The untrusted code inherits this process's memory. So the launcher starts with no environment and passes on
each call's socket unread: it never holds a secret, or any call's code, output or folder name.
"""

import gc
import os
import signal
import socket
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from tercet_tools.sandbox import wire
from tercet_tools.sandbox.linux import libc
from tercet_tools.sandbox.python import program, scratch, supervisor
from tercet_tools.sandbox.python.confinement import PythonConfinement
from tercet_tools.sandbox.types import SandboxError, SandboxLimits


def main(limits: tuple[Any, ...], parent: str, newest_abi: int) -> None:
    """Serves the socket that is its standard input, until the worker closes it or dies."""
    control = socket.socket(fileno=0)
    os.environ.clear()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        confinement = PythonConfinement(SandboxLimits(*limits), Path(parent), newest_abi)
    except (OSError, SandboxError) as error:
        control.send(str(error).encode(errors="replace"))
        return
    scratch.sweep(Path(parent))
    # The kernel reaps the supervisors, and the processes of a supervisor that was killed.
    libc.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    program.warm_up()
    gc.freeze()

    with suppress(ConnectionError):
        control.send(wire.READY)
        while calls := socket.recv_fds(control, 16, 1)[1]:
            with suppress(OSError):  # Out of processes. The worker sees the socket close.
                if os.fork() == 0:
                    _become_supervisor(calls[0], confinement, Path(parent))
            os.close(calls[0])
    with suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for them all.


def _become_supervisor(call: int, confinement: PythonConfinement, parent: Path) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with suppress(ConnectionError, EOFError):
            supervisor.serve(socket.socket(fileno=call), confinement, parent)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
