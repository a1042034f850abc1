"""The signals that stop `tercet up`. This module imports little, so that they are handled from the start."""

import os
import signal
from collections.abc import Callable


def stop_signals() -> list[signal.Signals]:
    """A closed terminal counts too, except under `nohup`."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def exit_on_stop_signals(*clean_ups: Callable[[], None]) -> None:
    """For until the supervisor runs. An orderly exit would wait for the threads of a download."""

    def leave(*_: object) -> None:
        try:
            for clean_up in clean_ups:
                clean_up()
        finally:
            os._exit(0)

    for number in stop_signals():
        signal.signal(number, leave)
