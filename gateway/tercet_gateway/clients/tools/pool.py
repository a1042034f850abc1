"""The pool's tool workers as one `Tools`: which of them gets a call, and when another may be tried.

A call goes to the least loaded worker, unless its server keeps a process or session for each tenant. Then it
goes to the worker that says it has the tenant's state, or for a new tenant, to one that every gateway picks
alike. So adding a worker moves no tenant.
"""

import asyncio
import hashlib
import random
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import partial

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.runtime.tracing import current_trace
from tercet_core.settings.process import GatewayToolSettings
from tercet_gateway.clients.client_set import ClientSet
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.tools.client import (
    CallLostError,
    CallMovedError,
    CallNotStartedError,
    ToolWorkerClient,
)
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.types.errors import quoted
from tercet_gateway.types.tools import BUILT_IN, ToolListResult, ToolResult
from tercet_proto.transport import MAX_ARGUMENT_BYTES
from tercet_proto.v1 import tools_pb2 as pb

WAIT_SECONDS = 10.0
ATTEMPTS = 4
_RECHECK_SECONDS = 0.5


class ToolUnavailableError(Exception):
    """No worker can take the call. The message says why."""


class ToolPoolClient:
    def __init__(self, metrics: GatewayMetrics, transports: WorkerTransports) -> None:
        self.settings = GatewayToolSettings()
        self._metrics = metrics
        self._links = ClientSet[str, ToolWorkerClient](
            lambda address: ToolWorkerClient(address, self._changed, transports)
        )
        self._next_change = asyncio.Event()

    @property
    def servers(self) -> Mapping[str, str | None]:
        return ({BUILT_IN: None} if self.settings.builtin else {}) | self.settings.servers

    @property
    def max_calls(self) -> int:
        return self.settings.max_calls

    @property
    def loop_seconds(self) -> float:
        return self.settings.loop_seconds

    async def listing(self, server: str, tenant: str) -> ToolListResult:
        for _ in range(ATTEMPTS):
            try:
                link = await self.choose(server, tenant)
                offer = link.offers[server]
                listing = (
                    await link.listing(server, tenant) if offer.per_tenant else ToolListResult(offer.tools)
                )
                if not (listing.full and self.should_retry(link, server, tenant)):
                    return listing
            except ToolUnavailableError as error:
                return ToolListResult(error=str(error))
            except CallNotStartedError:
                continue
        return ToolListResult(error=f"{ATTEMPTS} tool workers failed to list its tools")

    async def call(self, server: str, name: str, arguments: str, tenant: str) -> ToolResult:
        if len(arguments.encode(errors="replace")) > MAX_ARGUMENT_BYTES:
            return _not_run(f"its arguments are over {MAX_ARGUMENT_BYTES >> 20} MiB")
        try:
            call = pb.ToolCall(server=server, name=name, arguments=arguments, tenant=tenant)
        except ValueError:
            return _not_run("it is not valid Unicode")
        call.request_id, call.traceparent = current_trace.get()
        failures = 0
        while failures < ATTEMPTS:
            try:
                link = await self.choose(server, tenant)
                result = await link.call(call, partial(self._has_room, server, tenant, link))
                if not self.should_retry(link, server, tenant):
                    return result
            except ToolUnavailableError as error:
                self._metrics.tool_failures.labels("unavailable").inc()
                return _not_run(str(error))
            except CallLostError:
                # The sandbox leaves nothing behind, so only its calls are safe to repeat.
                if server == BUILT_IN and (failures := failures + 1) < ATTEMPTS:
                    continue
                self._metrics.tool_failures.labels("lost").inc()
                return ToolResult("the tool worker was lost during the call, which may have run", failed=True)
            except CallNotStartedError as error:
                failures += not isinstance(error, CallMovedError)
        self._metrics.tool_failures.labels("unavailable").inc()
        return _not_run(f"{ATTEMPTS} tool workers failed to start it")

    async def choose(self, server: str | None, tenant: str) -> ToolWorkerClient:
        """The worker for this tenant's call on that server, or with None, on all. Raises Unavailable."""
        if server is not None and server not in self.servers:
            raise ToolUnavailableError(
                f"this pool has no MCP server {quoted(server)}" if server else "python is not on"
            )
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                while (link := self._pick(server, tenant)) is None:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._next_change.wait(), _RECHECK_SECONDS)
        except TimeoutError:
            waited_for = f"the server {server}" if server and self._serving(None) else "a tool worker"
            raise ToolUnavailableError(f"{waited_for} was not ready within {WAIT_SECONDS:g} s") from None
        return link

    def server_of(self, tool: str) -> str:
        """The server of a tool that is named as on `/mcp`."""
        fitting = (name for name in self.settings.servers if tool.startswith(f"{name}__"))
        return max(fitting, key=len, default=BUILT_IN)

    async def choose_for_mcp(self, server: str | None, tenant: str) -> ToolWorkerClient:
        """The worker for a request to `/mcp`, which calls a tool of `server` or none. Raises Unavailable.

        Unlike `choose`, it also returns a worker on which the server is down. That worker says why.
        """
        return await self.choose(server if self._serving(server) else None, tenant)

    def should_retry(self, link: ToolWorkerClient, server: str, tenant: str) -> bool:
        """Whether other tenants took that worker's last places first, and another worker has room.

        The call has then not run: a tenant that calls gets a place, and keeps it while the worker lasts.
        """
        return not link.admits(server, tenant) and any(
            it.admits(server, tenant) for it in self._serving(server)
        )

    def update(self, addresses: Set[str]) -> None:
        self._links.update(addresses)
        self._changed()

    def connected(self) -> list[ToolWorkerClient]:
        return [link for link in self._links.all.values() if link.last_update is not None]

    def dialers(self) -> list[Dialer]:
        """Those of the listed workers, but for any that has said that it is stopping."""
        return [
            link.dialer
            for link in self._links.listed()
            if not (link.last_update and link.last_update.draining)
        ]

    def unconnected(self) -> list[str]:
        return [link.address for link in self._links.listed() if link.last_update is None]

    async def close(self) -> None:
        await self._links.close()

    def _pick(self, server: str | None, tenant: str) -> ToolWorkerClient | None:
        """None if waiting may help. Raises Unavailable if the server is down."""
        links = self._serving(server)
        if server is None and links:  # A worker that lacks a server is often the idlest.
            most = max(len(link.servers_up) for link in links)
            links = [link for link in links if len(link.servers_up) == most]
        if keepers := self._keeping_state(server):
            if homes := [link for link in self._serving(None) if link.has_state(server, tenant)]:
                home = max(homes, key=partial(_affinity, tenant))
                return home if home in keepers else None  # A new watch brings the offers one by one.
            if any(link.may_return_with(server, tenant) for link in self._links.all.values()):
                return None
            if fit := [link for link in links if link in keepers]:
                return max(fit, key=lambda link: (not link.is_full(server), _affinity(tenant, link)))
        if not links and server is not None and (reason := self._down(server)):
            raise ToolUnavailableError(reason)
        if server:
            links = [link for link in links if link.admits(server, tenant)] or links
        return min(links, key=lambda link: (link.load(server), random.random()), default=None)

    def _keeping_state(self, server: str | None) -> list[ToolWorkerClient]:
        """The workers on which that server, or with None any, has a process or session for each tenant."""
        return [
            link
            for link in self._serving(None)
            if any(offer.stateful and server in (None, name) for name, offer in link.offers.items())
        ]

    def _serving(self, server: str | None) -> list[ToolWorkerClient]:
        links = [link for link in self._links.all.values() if link.available]
        if server is None:
            return links
        return [link for link in links if server in link.servers_up]

    def _down(self, server: str) -> str | None:
        """Only if every worker says so. One that does not know the server is about to be replaced."""
        offers = [link.offers[server] for link in self._serving(None) if server in link.offers]
        if not offers or any(offer.state != pb.SERVER_STATE_DOWN for offer in offers):
            return None
        return (
            f"the server {server} is down: {offers[0].reason}"
            if server
            else f"python is off: {offers[0].reason}"
        )

    def _has_room(self, server: str, tenant: str, beside: ToolWorkerClient) -> bool:
        if self._keeping_state(server):
            return False
        others = (
            link for link in self._serving(server) if link is not beside and link.admits(server, tenant)
        )
        return any(link.last_update and link.load(server) < link.last_update.capacity for link in others)

    def _changed(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()
        if self._links.all:
            self._metrics.workers.labels("tools").set(len(self._serving(None)))


def _affinity(tenant: str, link: ToolWorkerClient) -> bytes:
    """The tenant's score for this worker in rendezvous hashing."""
    return hashlib.sha256(f"{link.address} {tenant}".encode(errors="replace")).digest()


def _not_run(reason: str) -> ToolResult:
    return ToolResult(f"the call did not run: {reason}", failed=True)
