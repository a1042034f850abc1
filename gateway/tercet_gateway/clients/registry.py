"""The workers that discovery has listed, with a link to each."""

from collections.abc import Callable, Set
from typing import NamedTuple

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import EngineName, WorkerRole
from tercet_gateway.clients.base import WorkerClient
from tercet_gateway.clients.client_set import ClientSet
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.grpc.client import GrpcWorkerClient
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.clients.vllm.client import VllmWorkerClient
from tercet_gateway.routing.worker_state import WorkerState


class WorkerEndpoint(NamedTuple):
    role: WorkerRole
    address: str
    engine: EngineName


class WorkerRegistry:
    def __init__(
        self, changed: Callable[[], None], metrics: GatewayMetrics, transports: WorkerTransports
    ) -> None:
        self._metrics = metrics
        self._transports = transports
        self.available: list[WorkerState] = []
        """Those that take new requests. `changed` is called whenever this is replaced."""
        self.discovered = False
        self.expects_prefill = False
        self._changed = changed
        self._links = ClientSet(self._new_link)

    def update(self, endpoints: Set[WorkerEndpoint]) -> None:
        self.discovered = True
        self._links.update(sorted(endpoints))
        self._refresh()

    def client(self, worker: WorkerState) -> WorkerClient:
        return self._links.all[WorkerEndpoint(worker.role, worker.address, worker.engine)]

    def unconnected(self) -> list[WorkerEndpoint]:
        return [it for it, link in self._links.all.items() if link.listed and link.state is None]

    def dialers(self, role: WorkerRole) -> list[Dialer]:
        """Those of the listed workers, but for any that has said that it is stopping."""
        links = (link for it, link in self._links.all.items() if it.role == role and link.listed)
        return [link.dialer for link in links if not (link.state and link.state.draining)]

    async def close(self) -> None:
        await self._links.close()

    def _new_link(self, endpoint: WorkerEndpoint) -> WorkerClient:
        if endpoint.engine == "vllm":
            return VllmWorkerClient(
                endpoint.role,
                endpoint.address,
                self._transports,
                self._refresh,
                self._vllm_prefills,
                lambda: self.expects_prefill,
                self._metrics,
            )
        return GrpcWorkerClient(endpoint.role, endpoint.address, self._refresh, self._transports)

    def _vllm_prefills(self) -> list[VllmWorkerClient]:
        return [
            it for it in self._links.listed() if isinstance(it, VllmWorkerClient) and it.role == "prefill"
        ]

    def _refresh(self) -> None:
        states = (link.state for link in self._links.listed())
        self.available = [state for state in states if state and not state.draining]
        self._changed()
