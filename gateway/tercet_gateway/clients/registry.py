"""The prefill and decode workers that discovery has listed, and the client class for each engine."""

from collections.abc import Callable
from typing import NamedTuple

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import EngineName, WorkerRole
from tercet_gateway.clients.base import ClientContext, ClientSet, WorkerClient
from tercet_gateway.clients.grpc.client import GrpcWorkerClient
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.clients.vllm.client import VllmWorkerClient
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EngineRequest

ENGINE_CLIENTS: dict[EngineName, type[WorkerClient]] = {"tercet": GrpcWorkerClient, "vllm": VllmWorkerClient}


class WorkerEndpoint(NamedTuple):
    """A worker as discovery lists it."""

    role: WorkerRole
    address: str
    engine: EngineName


class WorkerRegistry(ClientSet[WorkerEndpoint, WorkerClient]):
    """The clients of a pool's prefill and decode workers, and which of those workers are available."""

    def __init__(
        self, on_change: Callable[[], None], metrics: GatewayMetrics, transports: WorkerTransports
    ) -> None:
        super().__init__()
        self.context = ClientContext(transports, metrics, self._on_change, self._clients.values())
        self.available: list[WorkerState] = []
        """The workers that take new requests. `on_change` is called whenever this list is replaced."""
        self._by_worker: dict[WorkerState, WorkerClient] = {}
        self._notify = on_change

    def client(self, worker: WorkerState) -> WorkerClient:
        """The worker must be available."""
        return self._by_worker[worker]

    def can_decode(self, request: EngineRequest) -> bool:
        return any(worker.can_decode(request) for worker in self.available)

    def _new_client(self, key: WorkerEndpoint) -> WorkerClient:
        return ENGINE_CLIENTS[key.engine](key.role, key.address, self.context)

    def _on_change(self) -> None:
        clients = self._clients.values()
        self._by_worker = {it.state: it for it in clients if it.listed and it.state and not it.draining}
        self.available = list(self._by_worker)
        self._notify()
