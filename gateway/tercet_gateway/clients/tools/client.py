"""The client of one tool worker: a watch that is reopened when it breaks, and an RPC for each call."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import grpc

from tercet_gateway.clients.base import ManagedClient
from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.types.tools import ToolInfo, ToolListResult, ToolResult, ToolServerError
from tercet_proto.transport import open_channel
from tercet_proto.v1 import tools_pb2 as pb
from tercet_proto.v1.tools_pb2_grpc import ToolsStub

_RETRY_SECONDS = 0.25
_RECONSIDER_SECONDS = 1.0
_RETURN_SECONDS = 8.0
"""How long tenants wait for the worker that has their state, before they start afresh on another."""


class CallNotStartedError(Exception):
    """The call has certainly not run."""


class CallMovedError(CallNotStartedError):
    """The call left a worker's queue because another worker has room."""


class CallLostError(Exception):
    """The worker was lost during the call, which may have run."""


class ToolServerStatus(NamedTuple):
    """A tool server's state and tools, as one worker reports them."""

    state: "pb.ServerState.ValueType"
    reason: str
    tools: tuple[ToolInfo, ...]
    per_tenant: bool = False
    stateful: bool = False


class ToolWorkerClient(ManagedClient):
    """One tool worker's connection, servers and load."""

    def __init__(self, address: str, on_change: Callable[[], None], transports: WorkerTransports) -> None:
        self.address = address
        self.servers: dict[str, ToolServerStatus] = {}
        self.last_update: pb.ToolUpdate | None = None
        """None while it is not connected."""
        self.failed_call = False
        """A call has failed since its last update, so it gets no calls until the next."""
        self._residents: dict[str, frozenset[str]] | None = None
        """For each server, the tenants that have a process or session here. None before the first update."""
        self._full: set[str] = set()
        self._full_stateless: dict[str, frozenset[str]] = {}
        self._absent_since = time.monotonic()
        self._on_change = on_change
        self._own_calls: Counter[str | None] = Counter()
        self._peer_calls: dict[str, int] = {}
        self._timeouts: set[asyncio.Timeout] = set()
        self.dialer = Dialer(f"tool worker {address}", transports)

    @property
    def draining(self) -> bool:
        return bool(self.last_update and self.last_update.draining)

    @property
    def available(self) -> bool:
        serving = self.last_update is not None and not self.draining and not self.failed_call
        return self.listed and serving and self.dialer.transport.listed

    @property
    def servers_up(self) -> set[str]:
        return {name for name, status in self.servers.items() if status.state == pb.SERVER_STATE_UP}

    def has_state(self, server: str | None, tenant: str) -> bool:
        """Whether the tenant has a process or session of that server here, or with None, of any."""
        residents = self._residents or {}
        return any(tenant in tenants for name, tenants in residents.items() if server in (None, name))

    def is_full(self, server: str | None) -> bool:
        """Whether that server, or with None any, has no room here for the state of a further tenant."""
        return any(server in (None, name) for name in self._full)

    def admits(self, server: str, tenant: str) -> bool:
        """Whether that server already serves this tenant here, or has room for another tenant."""
        if server in self._full_stateless:
            return tenant in self._full_stateless[server]
        return not self.is_full(server) or self.has_state(server, tenant)

    def may_return_with(self, server: str | None, tenant: str) -> bool:
        """Whether the worker has only just become unavailable, and may have this tenant's state."""
        if not self.listed or (self._residents is not None and not self.has_state(server, tenant)):
            return False
        if self.last_update is not None:
            return not self.available and not self.draining
        return time.monotonic() - self._absent_since < _RETURN_SECONDS

    def load(self, server: str | None) -> int:
        """The calls on that server, or on all: this gateway's now, plus other gateways' as last reported."""
        if server is None:
            return self._own_calls.total() + sum(self._peer_calls.values())
        return self._own_calls[server] + self._peer_calls.get(server, 0)

    @asynccontextmanager
    async def track_call(self, server: str | None) -> AsyncIterator[None]:
        """Counts the block as a call. Raises TimeoutError if the worker is lost."""
        async with asyncio.timeout(None) as timeout:
            self._own_calls[server] += 1
            self._timeouts.add(timeout)
            try:
                yield
            finally:
                self._own_calls[server] -= 1
                self._timeouts.discard(timeout)

    async def call(self, call: pb.ToolCall, room_elsewhere: Callable[[], bool]) -> ToolResult:
        """Raises CallNotStartedError or CallLostError."""
        rpc, started = self._stub.Call(), False
        try:
            async with self.track_call(call.server):
                await rpc.write(pb.CallCommand(call=call))
                event = await _wait_in_queue(asyncio.ensure_future(rpc.read()), room_elsewhere)
                if isinstance(event, pb.CallEvent) and event.HasField("turn"):
                    started = True
                    await rpc.write(pb.CallCommand(go=pb.Go()))
                    event = await rpc.read()
            if isinstance(event, pb.CallEvent) and event.HasField("result"):
                return _result(event.result)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError):
            pass
        finally:
            rpc.cancel()
        self.failed_call = True
        raise CallLostError if started else CallNotStartedError

    async def listing(self, server: str, tenant: str) -> ToolListResult:
        """Raises CallNotStartedError."""
        try:
            async with self.track_call(server):
                reply = await self._stub.List(pb.ListRequest(server=server, tenant=tenant))
            status = _server_status(reply)
        except (grpc.aio.AioRpcError, TimeoutError, ValueError):
            self.failed_call = True
            raise CallNotStartedError from None
        if status.state != pb.SERVER_STATE_UP:
            return ToolListResult((), status.reason, reply.full)
        return ToolListResult(status.tools)

    async def run(self) -> None:
        async for transport in self.dialer.attempts(self._wanted):
            # The previous channel may be dead or have an expired certificate.
            async with open_channel(self.address, transport) as channel:
                self._stub = ToolsStub(channel)
                watch = self._stub.Watch(pb.WatchRequest())
                self._on_disconnected(await self.dialer.read(watch, self._on_update, self._wanted))
                await self._end_calls()

    def _wanted(self) -> bool:
        return self.listed or self._own_calls.total() > 0

    async def _end_calls(self) -> None:
        """A result may be just behind the end of the watch. Closing the channel would cancel its reader."""
        await asyncio.sleep(_RETRY_SECONDS)
        while self._own_calls.total():
            while self._timeouts:
                self._timeouts.pop().reschedule(0)
            await asyncio.sleep(0.01)

    def _on_disconnected(self, reason: str) -> None:
        self.dialer.on_failed(reason, listed=self.listed, draining=self.draining)
        if self.last_update is not None:
            self._absent_since = time.monotonic()
        if self.draining:
            self._residents, self._full = {}, set()
        self.last_update, self.servers = None, {}
        self._on_change()

    def _on_update(self, update: pb.ToolUpdate) -> str | None:
        """Returns a reason if the watch must end."""
        if self.last_update is None:
            self.dialer.on_connected()
        if update.HasField("server"):
            try:
                self.servers[update.server.name] = _server_status(update.server)
            except ValueError:
                return "it sent a schema that is not JSON"
        if update.HasField("residents") or self.last_update is None:
            residents, stateless = update.residents.servers, update.residents.full_stateless
            self._residents = {name: frozenset(it.tenants) for name, it in residents.items()}
            self._full = {name for name, it in residents.items() if it.full}
            self._full_stateless = {name: frozenset(it.tenants) for name, it in stateless.items()}
        self._peer_calls = {name: max(0, n - self._own_calls[name]) for name, n in update.calls.items()}
        self.last_update, self.failed_call = update, False
        self._on_change()
        return None


async def _wait_in_queue(first: "asyncio.Future[object]", room_elsewhere: Callable[[], bool]) -> object:
    """Waits for a call's first event, but leaves the queue if another worker, such as a new one, has room."""
    try:
        while not (await asyncio.wait([first], timeout=_RECONSIDER_SECONDS))[0]:
            if room_elsewhere():
                raise CallMovedError
        return first.result()
    finally:
        first.cancel()


def _server_status(server: pb.ToolServer) -> ToolServerStatus:
    tools = (
        ToolInfo(it.name, it.description, json.loads(it.input_schema), json.loads(it.annotations or "null"))
        for it in server.tools
    )
    return ToolServerStatus(server.state, server.reason, tuple(tools), server.per_tenant, server.stateful)


def _result(result: pb.CallResult) -> ToolResult:
    error = None
    if result.HasField("jsonrpc_code"):
        error = ToolServerError("jsonrpc", result.jsonrpc_code)
    elif result.HasField("http_status"):
        error = ToolServerError("http", result.http_status)
    return ToolResult(result.text, result.failed, error)
