"""Chooses the tool worker for each call, and decides when another worker may be tried.

A call goes to the least loaded worker, unless its server keeps a process or session for each tenant. Then it
goes to the worker that has the tenant's state. A new tenant's worker is chosen by rendezvous hashing, on
which all gateways agree. So adding a worker moves no tenant.
"""

import asyncio
import hashlib
import random
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.runtime.tracing import current_trace
from tercet_core.settings.process import GatewayToolSettings
from tercet_gateway.clients.base import ClientSet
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


class ToolPoolClient(ClientSet[str, ToolWorkerClient]):
    """Lists and calls the pool's own tools, through a client for each tool worker's address."""

    def __init__(self, metrics: GatewayMetrics, transports: WorkerTransports) -> None:
        super().__init__()
        self.settings = GatewayToolSettings()
        self._metrics = metrics
        self._transports = transports
        self._next_change = asyncio.Event()

    @property
    def servers(self) -> Mapping[str, str | None]:
        """The manifest's servers, each with its URL if it has one, and `BUILT_IN` if that is on."""
        return ({BUILT_IN: None} if self.settings.builtin else {}) | self.settings.servers

    async def listing(self, server: str, tenant: str) -> ToolListResult:
        """What the server offers to this tenant. Waits a bounded time for a worker, and never raises."""
        for _ in range(ATTEMPTS):
            try:
                client = await self.choose(server, tenant)
                if not client.servers[server].per_tenant:
                    return ToolListResult(client.servers[server].tools)
                listing = await client.listing(server, tenant)
                if not (listing.full and self.should_retry(client, server, tenant)):
                    return listing
            except ToolUnavailableError as error:
                return ToolListResult(error=str(error))
            except CallNotStartedError:
                continue
        return ToolListResult(error=f"{ATTEMPTS} tool workers failed to list its tools")

    async def call(self, server: str, name: str, arguments: str, tenant: str) -> ToolResult:
        """Never raises, and repeats no MCP call that may have run. Cancelling it stops the tool."""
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
                client = await self.choose(server, tenant)
                result = await client.call(call, partial(self._has_room_elsewhere, server, tenant, client))
                if not self.should_retry(client, server, tenant):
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
        """Waits for a worker for the tenant's call on that server, or on all. Raises ToolUnavailableError."""
        if server is not None and server not in self.servers:
            reason = f"this pool has no MCP server {quoted(server)}" if server else "python is not on"
            raise ToolUnavailableError(reason)
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                while (client := self._pick(server, tenant)) is None:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._next_change.wait(), _RECHECK_SECONDS)
        except TimeoutError:
            waited_for = f"the server {server}" if server and self._serving(None) else "a tool worker"
            raise ToolUnavailableError(f"{waited_for} was not ready within {WAIT_SECONDS:g} s") from None
        return client

    def server_of(self, tool: str) -> str:
        """The server of a tool that is named as on `/mcp`."""
        fitting = (name for name in self.settings.servers if tool.startswith(f"{name}__"))
        return max(fitting, key=len, default=BUILT_IN)

    async def choose_for_mcp(self, server: str | None, tenant: str) -> ToolWorkerClient:
        """The worker for a request to `/mcp`, which calls a tool of `server` or none.

        Unlike `choose`, it also returns a worker on which the server is down. That worker says why.
        """
        return await self.choose(server if self._serving(server) else None, tenant)

    def should_retry(self, client: ToolWorkerClient, server: str, tenant: str) -> bool:
        """Whether other tenants filled that worker's server first, and another worker has room.

        The call has then not run: a tenant whose call runs stays admitted for the worker's lifetime.
        """
        return not client.admits(server, tenant) and bool(self._admitting(server, tenant))

    def connected(self) -> list[ToolWorkerClient]:
        return [client for client in self._clients.values() if client.last_update is not None]

    def _new_client(self, key: str) -> ToolWorkerClient:
        return ToolWorkerClient(key, self._on_change, self._transports)

    def _pick(self, server: str | None, tenant: str) -> ToolWorkerClient | None:
        """None if waiting may help. Raises ToolUnavailableError if the server is down."""
        clients = self._serving(server)
        if server is None and clients:  # A worker that lacks a server is often the idlest.
            most = max(len(client.servers_up) for client in clients)
            clients = [client for client in clients if len(client.servers_up) == most]
        if stateful := self._stateful_workers(server):
            if holders := [client for client in self._serving(None) if client.has_state(server, tenant)]:
                holder = max(holders, key=partial(_affinity, tenant))
                return holder if holder in stateful else None  # A new watch reports the servers one by one.
            if any(client.may_return_with(server, tenant) for client in self._clients.values()):
                return None
            if fit := [client for client in clients if client in stateful]:
                return max(fit, key=lambda client: (not client.is_full(server), _affinity(tenant, client)))
        if not clients and server is not None and (reason := self._down_reason(server)):
            raise ToolUnavailableError(reason)
        if server:
            clients = self._admitting(server, tenant) or clients
        return min(clients, key=lambda client: (client.load(server), random.random()), default=None)

    def _stateful_workers(self, server: str | None) -> list[ToolWorkerClient]:
        """The workers on which that server, or with None any, has a process or session for each tenant."""
        return [
            client
            for client in self._serving(None)
            if any(status.stateful and server in (None, name) for name, status in client.servers.items())
        ]

    def _serving(self, server: str | None) -> list[ToolWorkerClient]:
        available = (client for client in self._clients.values() if client.available)
        return [client for client in available if server is None or server in client.servers_up]

    def _admitting(self, server: str, tenant: str) -> list[ToolWorkerClient]:
        return [client for client in self._serving(server) if client.admits(server, tenant)]

    def _down_reason(self, server: str) -> str | None:
        """Why the server is down on every worker that knows it. Others are about to be replaced."""
        statuses = [client.servers[server] for client in self._serving(None) if server in client.servers]
        if not statuses or any(status.state != pb.SERVER_STATE_DOWN for status in statuses):
            return None
        what = f"the server {server} is down" if server else "python is off"
        return f"{what}: {statuses[0].reason}"

    def _has_room_elsewhere(self, server: str, tenant: str, current: ToolWorkerClient) -> bool:
        if self._stateful_workers(server):
            return False
        others = (it for it in self._admitting(server, tenant) if it is not current)
        return any(it.last_update and it.load(server) < it.last_update.capacity for it in others)

    def _on_change(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()
        if self._clients:
            self._metrics.workers.labels("tools").set(len(self._serving(None)))


def _affinity(tenant: str, client: ToolWorkerClient) -> bytes:
    """The tenant's score for this worker in rendezvous hashing."""
    return hashlib.sha256(f"{client.address} {tenant}".encode(errors="replace")).digest()


def _not_run(reason: str) -> ToolResult:
    return ToolResult(f"the call did not run: {reason}", failed=True)
