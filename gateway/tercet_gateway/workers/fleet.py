"""The workers that discovery has listed, with a link to each."""

from collections.abc import Callable, Set
from typing import NamedTuple

from tercet_core.metrics.gateway import GatewayMetrics
from tercet_core.settings import Engine, WorkerRole
from tercet_gateway.routing.state import WorkerState
from tercet_gateway.workers.dialer import Dialer
from tercet_gateway.workers.grpc.link import GrpcLink
from tercet_gateway.workers.link import Link
from tercet_gateway.workers.link_set import LinkSet
from tercet_gateway.workers.transports import WorkerTransports
from tercet_gateway.workers.vllm.link import VllmLink


class Endpoint(NamedTuple):
    role: WorkerRole
    address: str
    engine: Engine


class Fleet:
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
        self._links = LinkSet(self._new_link)

    def update(self, endpoints: Set[Endpoint]) -> None:
        self.discovered = True
        self._links.update(sorted(endpoints))
        self._refresh()

    def link(self, worker: WorkerState) -> Link:
        return self._links.all[Endpoint(worker.role, worker.address, worker.engine)]

    def unconnected(self) -> list[Endpoint]:
        return [it for it, link in self._links.all.items() if link.listed and link.state is None]

    def dialers(self, role: WorkerRole) -> list[Dialer]:
        """Those of the listed workers, but for any that has said that it is stopping."""
        links = (link for it, link in self._links.all.items() if it.role == role and link.listed)
        return [link.dialer for link in links if not (link.state and link.state.draining)]

    async def close(self) -> None:
        await self._links.close()

    def _new_link(self, endpoint: Endpoint) -> Link:
        if endpoint.engine == "vllm":
            return VllmLink(
                endpoint.role,
                endpoint.address,
                self._transports,
                self._refresh,
                self._vllm_prefills,
                lambda: self.expects_prefill,
                self._metrics,
            )
        return GrpcLink(endpoint.role, endpoint.address, self._refresh, self._transports)

    def _vllm_prefills(self) -> list[VllmLink]:
        return [it for it in self._links.listed() if isinstance(it, VllmLink) and it.role == "prefill"]

    def _refresh(self) -> None:
        states = (link.state for link in self._links.listed())
        self.available = [state for state in states if state and not state.draining]
        self._changed()
