"""Reads a child's settings from `tercet up`, and exits the child when `tercet up` exits.

The supervisor writes the settings to the child's standard input as one line, and keeps the pipe open. However
the supervisor ends, even by SIGKILL, the system closes the pipe. That works on any Unix.
"""

import os
import sys
import threading


def attach_to_supervisor() -> bytes:
    """Returns the settings. From then on, this process ends as soon as its supervisor does."""
    settings = sys.stdin.buffer.readline()
    threading.Thread(target=_exit_when_closed, name="supervisor-pipe", daemon=True).start()
    return settings


def _exit_when_closed() -> None:
    # Not through sys.stdin, whose lock the interpreter needs when it exits.
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)
