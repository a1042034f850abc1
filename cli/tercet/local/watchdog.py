"""Runs a third-party program so that none of its processes outlives it or `tercet up`.

The supervisor starts this module as a session leader, and keeps its standard input open. The module forks a
watcher and execs the program. The watcher kills the process group when the program ends or the pipe closes.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

_POLL_SECONDS = 0.1
_GRACE_POLLS = 15
_NOT_STARTED = 127


def main(command: list[str]) -> None:
    leader = os.getpid()
    if os.fork() == 0:
        _watch(leader)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_STARTED)


def _watch(leader: int) -> None:
    os.setpgid(0, 0)
    # Nothing is ever written to the pipe, so it is readable only once it is closed.
    while os.getppid() == leader and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    with suppress(ProcessLookupError, PermissionError):
        # Python's resource tracker ignores SIGTERM, and removes shared memory once the others have ended.
        os.killpg(leader, signal.SIGTERM)
        for _ in range(_GRACE_POLLS):
            time.sleep(_POLL_SECONDS)
            os.killpg(leader, 0)
        os.killpg(leader, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
