"""The way to one tool worker: a watch that is reopened when it breaks, and an RPC for each call."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import grpc

from tercet_gateway.clients.dialer import Dialer
from tercet_gateway.clients.heartbeat import HeartbeatTimeout
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.types.tools import ToolInfo, ToolListResult, ToolResult, ToolServerError
from tercet_proto.transport import describe_rpc_error, open_channel
from tercet_proto.v1 import tools_pb2 as pb
from tercet_proto.v1.tools_pb2_grpc import ToolsStub

_RETRY_SECONDS = 0.25
_RECONSIDER_SECONDS = 1.0
_RETURN_SECONDS = 8.0
"""How long tenants wait for the worker that has their state, before they start afresh on another."""


class CallNotStartedError(Exception):
    """The call has certainly not run."""


class CallMovedError(CallNotStartedError):
    """It left the queue for a worker with room."""


class CallLostError(Exception):
    """The call may have run."""


class ToolServerStatus(NamedTuple):
    state: "pb.ServerState.ValueType"
    reason: str
    tools: tuple[ToolInfo, ...]
    per_tenant: bool = False
    stateful: bool = False


class ToolWorkerClient:
    def __init__(self, address: str, changed: Callable[[], None], transports: WorkerTransports) -> None:
        self.address = address
        self.listed = True
        self.offers: dict[str, ToolServerStatus] = {}
        self.last_update: pb.ToolUpdate | None = None
        """None while it is not connected."""
        self.failed_call = False
        """It has failed a call since its last update."""
        self._residents: dict[str, frozenset[str]] | None = None
        """By server, the tenants whose state it last said that it has. None until it has first been heard."""
        self._full: set[str] = set()
        self._full_stateless: dict[str, frozenset[str]] = {}
        self._absent_since = time.monotonic()
        self._changed = changed
        self._own: Counter[str | None] = Counter()
        self._others: dict[str, int] = {}
        self._guards: set[asyncio.Timeout] = set()
        self._silence = HeartbeatTimeout()
        self.dialer = Dialer(f"tool worker {address}", transports)

    @property
    def available(self) -> bool:
        serving = self.last_update is not None and not self.last_update.draining and not self.failed_call
        return self.listed and serving and self.dialer.transport.listed

    @property
    def servers_up(self) -> set[str]:
        return {name for name, offer in self.offers.items() if offer.state == pb.SERVER_STATE_UP}

    def has_state(self, server: str | None, tenant: str) -> bool:
        """Whether the tenant has a process or session of that server here, or with None, of any."""
        residents = self._residents or {}
        return any(tenant in tenants for name, tenants in residents.items() if server in (None, name))

    def is_full(self, server: str | None) -> bool:
        """Whether that server, or with None any, has no room here for the state of a further tenant."""
        return any(server in (None, name) for name in self._full)

    def admits(self, server: str, tenant: str) -> bool:
        """Whether that server has a place here for this tenant, or room for one."""
        if server in self._full_stateless:
            return tenant in self._full_stateless[server]
        return not self.is_full(server) or self.has_state(server, tenant)

    def may_return_with(self, server: str | None, tenant: str) -> bool:
        """Whether it is briefly out of reach, and has or may have this tenant's state."""
        if not self.listed or (self._residents is not None and not self.has_state(server, tenant)):
            return False
        if self.last_update is not None:
            return not self.available and not self.last_update.draining
        return time.monotonic() - self._absent_since < _RETURN_SECONDS

    def load(self, server: str | None) -> int:
        """Its calls on that server, or on all: this gateway's as of now, and the others' as last reported."""
        if server is None:
            return self._own.total() + sum(self._others.values())
        return self._own[server] + self._others.get(server, 0)

    @asynccontextmanager
    async def track_call(self, server: str | None) -> AsyncIterator[None]:
        """Counts as load. Raises TimeoutError if the worker falls silent."""
        async with asyncio.timeout(None) as guard:
            self._own[server] += 1
            self._guards.add(guard)
            try:
                yield
            finally:
                self._own[server] -= 1
                self._guards.discard(guard)

    async def call(self, call: pb.ToolCall, room_elsewhere: Callable[[], bool]) -> ToolResult:
        """Raises NotStarted or Lost."""
        rpc, started = self._stub.Call(), False
        try:
            async with self.track_call(call.server):
                await rpc.write(pb.CallCommand(call=call))
                event = await _queued(asyncio.ensure_future(rpc.read()), room_elsewhere)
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
        """Raises NotStarted."""
        try:
            async with self.track_call(server):
                reply = await self._stub.List(pb.ListRequest(server=server, tenant=tenant))
            offer = _offer(reply)
        except (grpc.aio.AioRpcError, TimeoutError, ValueError):
            self.failed_call = True
            raise CallNotStartedError from None
        return (
            ToolListResult(offer.tools)
            if offer.state == pb.SERVER_STATE_UP
            else ToolListResult((), offer.reason, reply.full)
        )

    async def run(self, ended: Callable[[], None]) -> None:
        """Until it is no longer listed and its calls have ended."""
        async for transport in self.dialer.attempts(self._wanted):
            # A new one, since the old one may be cut off unawares, or its certificate expired.
            async with open_channel(self.address, transport) as channel:
                self._stub = ToolsStub(channel)
                self._disconnected(await self._session())
                await self._end_calls()
        ended()

    def _wanted(self) -> bool:
        return self.listed or self._own.total() > 0

    async def _end_calls(self) -> None:
        """A result may be just behind the end of the watch. Closing the channel would cancel its reader."""
        await asyncio.sleep(_RETRY_SECONDS)
        while self._own.total():
            while self._guards:
                self._guards.pop().reschedule(0)
            await asyncio.sleep(0.01)

    def _disconnected(self, reason: str) -> None:
        self.dialer.failed(
            reason, listed=self.listed, draining=bool(self.last_update and self.last_update.draining)
        )
        if self.last_update is not None:
            self._absent_since = time.monotonic()
            if self.last_update.draining:
                self._residents, self._full = {}, set()
        self.last_update, self.offers = None, {}
        self._changed()

    async def _session(self) -> str:
        """Returns why it ended."""
        watch = self._stub.Watch(pb.WatchRequest())
        try:
            return await self._silence.guard(
                self._read(watch), lambda: self.dialer.transport.listed and self._wanted()
            )
        finally:
            watch.cancel()

    async def _read(self, watch: "grpc.aio.UnaryStreamCall[pb.WatchRequest, pb.ToolUpdate]") -> str:
        try:
            async for update in watch:
                if self.last_update is None:
                    self.dialer.connected()
                if update.HasField("server"):
                    self.offers[update.server.name] = _offer(update.server)
                if update.HasField("residents") or self.last_update is None:
                    servers = update.residents.servers
                    self._residents = {name: frozenset(it.tenants) for name, it in servers.items()}
                    self._full = {name for name, it in servers.items() if it.full}
                    stateless = update.residents.full_stateless
                    self._full_stateless = {name: frozenset(it.tenants) for name, it in stateless.items()}
                self._others = {name: max(0, n - self._own[name]) for name, n in update.calls.items()}
                self.last_update, self.failed_call, self._silence.ticks = update, False, 0
                self._changed()
        except grpc.aio.AioRpcError as error:
            return describe_rpc_error(error, connected=self.last_update is not None)
        except ValueError:
            return "it sent a schema that is not JSON"
        return "it ended the watch"


async def _queued(first: "asyncio.Future[object]", room_elsewhere: Callable[[], bool]) -> object:
    """The worker's first event. Workers that are added for a long queue get their share of it."""
    try:
        while not (await asyncio.wait([first], timeout=_RECONSIDER_SECONDS))[0]:
            if room_elsewhere():
                raise CallMovedError
        return first.result()
    finally:
        first.cancel()


def _offer(server: pb.ToolServer) -> ToolServerStatus:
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
