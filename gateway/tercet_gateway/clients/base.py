"""What the rest of the gateway needs of a connection to one worker, whatever its engine."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tercet_gateway.clients.client_set import ManagedClient
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.routing.router import Route
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EngineRequest, GenerationListener


class WorkerClient(ManagedClient, Protocol):
    state: WorkerState | None
    """None while the worker cannot be reached."""
    dialer: Dialer

    def start(
        self, request: EngineRequest, output: Sequence[int], route: Route, listener: GenerationListener
    ) -> Callable[[], None]:
        """Returns a function that cancels the sequence, and does nothing once it has ended."""

    def pause(self, request: EngineRequest, tokens: Sequence[int], seconds: float) -> Callable[[], None]:
        """Ask that the KV of these tokens be kept, for a wait of about so long. The result ends the wait."""
