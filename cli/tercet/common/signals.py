"""The signals that stop a command. This module imports little, so that they are handled from the start."""

import os
import signal
from collections.abc import Callable


def stop_signals() -> list[signal.Signals]:
    """SIGINT, SIGTERM and SIGHUP. SIGHUP is left out under `nohup`."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def exit_on_stop_signals(*cleanups: Callable[[], None]) -> None:
    """Exits at once on a stop signal, since a normal exit would wait for a download's threads."""

    def exit_now(*_: object) -> None:
        try:
            for cleanup in cleanups:
                cleanup()
        finally:
            os._exit(0)

    for number in stop_signals():
        signal.signal(number, exit_now)
