"""The workers that discovery has listed, with a link to each."""

import asyncio
from collections.abc import Callable, Set
from functools import partial
from typing import NamedTuple

from tercet_core.membership import Membership
from tercet_core.metrics.gateway import GatewayMetrics
from tercet_core.settings import Engine, WorkerRole
from tercet_gateway.routing.state import WorkerState
from tercet_gateway.workers.grpc_link import GrpcLink
from tercet_gateway.workers.link import Link
from tercet_gateway.workers.vllm.link import VllmLink
from tercet_gateway.workers.vllm.server import Server


class Endpoint(NamedTuple):
    role: WorkerRole
    address: str
    engine: Engine


class Fleet:
    def __init__(self, changed: Callable[[], None], metrics: GatewayMetrics, membership: Membership) -> None:
        self._metrics = metrics
        self._membership = membership
        self.available: list[WorkerState] = []
        """Those that take new requests. `changed` is called whenever this is replaced."""
        self.discovered = False
        self.expects_prefill = False
        self._changed = changed
        self._links: dict[Endpoint, Link] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self, endpoints: Set[Endpoint]) -> None:
        self.discovered = True
        for endpoint in sorted(endpoints - self._links.keys()):
            self._links[endpoint] = link = self._new_link(endpoint)
            task = asyncio.create_task(link.run(partial(self._forget, endpoint)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        for endpoint, link in self._links.items():
            link.listed = endpoint in endpoints
        self._refresh()

    def link(self, worker: WorkerState) -> Link:
        return self._links[Endpoint(worker.role, worker.address, worker.engine)]

    def unconnected(self) -> list[Endpoint]:
        return [endpoint for endpoint, link in self._links.items() if link.listed and link.state is None]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _new_link(self, endpoint: Endpoint) -> Link:
        if endpoint.engine == "vllm":
            return VllmLink(
                endpoint.role,
                Server(endpoint.address, self._membership),
                self._refresh,
                self._vllm_prefills,
                lambda: self.expects_prefill,
                self._metrics,
            )
        return GrpcLink(endpoint.role, endpoint.address, self._refresh, self._membership)

    def _forget(self, endpoint: Endpoint) -> None:
        del self._links[endpoint]

    def _vllm_prefills(self) -> list[VllmLink]:
        listed = (link for link in self._links.values() if link.listed)
        return [link for link in listed if isinstance(link, VllmLink) and link.role == "prefill"]

    def _refresh(self) -> None:
        states = (link.state for link in self._links.values() if link.listed)
        self.available = [state for state in states if state and not state.draining]
        self._changed()
