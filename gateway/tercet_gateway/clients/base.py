"""The interfaces of a connection to one worker, and the set that keeps one running for each worker."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set, ValuesView
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import WorkerRole
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.routing.query import Route
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.images import Image
from tercet_gateway.types.request import Cancel, EngineRequest, GenerationListener


class WorkerLostError(Exception):
    """This worker could not answer a call, but another might."""


class ManagedClient(ABC):
    """A connection to one prefill, decode or tool worker, which a `ClientSet` runs."""

    dialer: Dialer
    listed = True
    """False once discovery has dropped the worker. The client then takes no new work."""

    @property
    @abstractmethod
    def draining(self) -> bool: ...

    @abstractmethod
    async def run(self) -> None:
        """Connect and reconnect, until the worker is no longer listed and its work has ended."""

    async def close(self) -> None:  # noqa: B027
        """Called after `run` has returned or been cancelled."""


@dataclass(slots=True)
class ClientContext:
    """What all of a gateway's worker clients share."""

    transports: WorkerTransports
    metrics: GatewayMetrics
    on_change: Callable[[], None]
    """Call it when a worker connects, begins to drain, is lost, or reports room that it lacked."""
    clients: ValuesView["WorkerClient"]
    expects_prefill: bool = False


class WorkerClient(ManagedClient):
    """The gateway's interface to one prefill or decode worker. Each engine implements it."""

    port_name: ClassVar[str]
    """The name of this engine's port in a Service. It must be unique, since discovery tells engines by it."""
    noun: ClassVar[str] = "worker"
    """What logs and the pool's status call it."""

    def __init__(self, role: WorkerRole, address: str, context: ClientContext) -> None:
        self.role = role
        self.address = address
        self.dialer = Dialer(f"{role} {self.noun} {address}", context.transports)
        self.state: WorkerState | None = None
        """None while the worker cannot be reached."""
        self._context = context

    @property
    def draining(self) -> bool:
        return bool(self.state and self.state.draining)

    @abstractmethod
    def start(
        self, request: EngineRequest, output: Sequence[int], route: Route, listener: GenerationListener
    ) -> Cancel:
        """Start a sequence after `output`. Returns a function that cancels it, unless it has ended."""

    def pause(self, request: EngineRequest, tokens: Sequence[int], seconds: float) -> Cancel:
        """Hint that the KV of these tokens is needed again in about `seconds`. The result ends the hint."""
        return lambda: None

    async def count_image_tokens(self, worker: WorkerState, image: Image, request_id: str) -> int | str:
        """The image's tokens in a prompt, or why it cannot be used. Raises WorkerLostError."""
        return "this model's engine reads only text"


_Key = TypeVar("_Key")
_Client = TypeVar("_Client", bound=ManagedClient)


class ClientSet(ABC, Generic[_Key, _Client]):
    """Runs a client for each worker that discovery lists. An unlisted one stays until its work has ended."""

    def __init__(self) -> None:
        self._clients: dict[_Key, _Client] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self, keys: Set[_Key]) -> None:
        for key in sorted(keys - self._clients.keys(), key=str):
            self._clients[key] = self._new_client(key)
            task = asyncio.create_task(self._run(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        for key, client in self._clients.items():
            client.listed = key in keys
        self._on_change()

    def unconnected(self) -> list[_Key]:
        return [key for key, client in self._clients.items() if client.listed and client.dialer.error]

    def dialers(self) -> dict[_Key, Dialer]:
        """The dialers of the listed workers that are not draining."""
        return {key: it.dialer for key, it in self._clients.items() if it.listed and not it.draining}

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @abstractmethod
    def _new_client(self, key: _Key) -> _Client: ...

    @abstractmethod
    def _on_change(self) -> None: ...

    async def _run(self, key: _Key) -> None:
        client = self._clients[key]
        try:
            await client.run()
            del self._clients[key]  # Before any await, so that a worker that is listed again gets a new one.
        finally:
            await client.close()
