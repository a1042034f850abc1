"""What the rest of the gateway needs of a connection to one worker, whatever its engine."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tercet_gateway.request import Listener, Request
from tercet_gateway.routing.route import Route
from tercet_gateway.routing.state import WorkerState
from tercet_gateway.workers.dialer import Dialer
from tercet_gateway.workers.link_set import Runs


class Link(Runs, Protocol):
    state: WorkerState | None
    """None while the worker cannot be reached."""
    dialer: Dialer

    def start(
        self, request: Request, output: Sequence[int], route: Route, listener: Listener
    ) -> Callable[[], None]:
        """Returns a function that cancels the sequence, and does nothing once it has ended."""

    def pause(self, request: Request, tokens: Sequence[int], seconds: float) -> Callable[[], None]:
        """Ask that the KV of these tokens be kept, for a wait of about so long. The result ends the wait."""
