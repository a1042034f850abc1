"""A minimal init, for a role that is the first process of its container.

Linux gives process 1 no signal that it has no handler for, so a role that is still starting would miss its
SIGTERM. Process 1 also inherits every orphan. So it only forwards signals and reaps children, and the role
runs in a child. This works in any image that has Tercet, with no init program in it.
"""

import os
import signal

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def continue_in_child() -> None:
    """Returns only in the child. The parent exits as the child does, with 128 added to a signal's number."""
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
