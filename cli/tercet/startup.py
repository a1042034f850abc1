"""What a process does as it starts: act as init, import quickly, and attach to `tercet up`."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def continue_in_child() -> None:
    """Forks a container's first process, and returns only in the child. The image needs no init program.

    Linux gives process 1 no signal that it has no handler for, so a role that is still starting would miss
    its SIGTERM. Process 1 also inherits every orphan. So the parent only forwards signals and reaps children.
    It exits as the child does, with 128 added to a signal's number.
    """
    awaited = {*_FORWARDED, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        if (number := signal.sigwait(awaited)) in _FORWARDED:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Speeds up imports. Then freezes all objects, so that later collections do not pause streams."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def attach_to_supervisor() -> bytes:
    """Returns the settings from `tercet up`. From then on, this process ends as soon as `tercet up` does.

    The settings come as one line on standard input, and the pipe stays open. However `tercet up` ends, even
    by SIGKILL, the system closes the pipe. That works on any Unix.
    """
    settings = sys.stdin.buffer.readline()
    threading.Thread(target=_exit_when_closed, name="supervisor-pipe", daemon=True).start()
    return settings


def _exit_when_closed() -> None:
    # Not through sys.stdin, whose lock the interpreter needs when it exits.
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)
