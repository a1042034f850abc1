"""The gRPC service `tercet.v1.Tools`."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

import grpc
import pydantic_core
from mcp.types import CallToolResult, Tool

from tercet_core.runtime.tracing import RequestTrace, current_trace
from tercet_proto.transport import HEARTBEAT_SECONDS, SILENCE_SECONDS
from tercet_proto.v1 import tools_pb2 as pb
from tercet_proto.v1.tools_pb2_grpc import ToolsServicer
from tercet_tools.dispatcher import ToolDispatcher
from tercet_tools.providers.base import McpErrorResult, ToolListing, ToolProvider
from tercet_tools.providers.results import failure, text_of, truncate

_STATES = {"starting": pb.SERVER_STATE_STARTING, "up": pb.SERVER_STATE_UP, "down": pb.SERVER_STATE_DOWN}

Context = grpc.aio.ServicerContext[Any, Any]


class ToolsService(ToolsServicer):
    """Serves gateways: it reports the worker's tools and load, and runs their calls."""

    def __init__(self, dispatcher: ToolDispatcher, mcp_port: int) -> None:
        self._dispatcher = dispatcher
        self._mcp_port = mcp_port
        self._draining = False
        self._ended = False
        self._queued_calls: set[asyncio.Timeout] = set()

    def drain(self) -> None:
        """Refuses new and queued calls, which their gateways then send to other workers."""
        self._draining = True
        self._dispatcher.notify_change()
        while self._queued_calls:
            self._queued_calls.pop().reschedule(0)

    def end_watches(self) -> None:
        self._ended = True
        self._dispatcher.notify_change()

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.ToolUpdate]:
        sent: dict[str, ToolListing] = {}
        sent_residents = None
        while not self._ended:
            change = self._dispatcher.next_change
            providers = self._dispatcher.providers
            changed = [it for name, it in providers.items() if sent.get(name) is not it.listing]
            servers: list[pb.ToolServer | None] = [_server_message(it, it.listing) for it in changed]
            sent = {name: it.listing for name, it in providers.items()}
            residents = _residents_message(providers.values())
            residents_changed, sent_residents = residents != sent_residents, residents
            for server in servers or [None]:
                yield pb.ToolUpdate(
                    server=server,
                    calls={name: it.running + it.queued for name, it in self._dispatcher.queues.items()},
                    capacity=self._dispatcher.capacity,
                    draining=self._draining,
                    mcp_port=self._mcp_port,
                    residents=residents if residents_changed else None,
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(change.wait(), HEARTBEAT_SECONDS)

    async def List(self, request: pb.ListRequest, context: Context) -> pb.ToolServer:
        if (provider := self._dispatcher.providers.get(request.server)) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such server")
        return _server_message(provider, await provider.listing_for(request.tenant))

    async def Call(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        call = (await _read_command(context, "call")).call
        current_trace.set(RequestTrace(call.request_id, call.traceparent))
        try:
            result = await self._run(call, context)
        except TimeoutError:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is draining")
        await context.write(pb.CallEvent(result=_result_message(result)))

    async def _run(self, call: pb.ToolCall, context: Context) -> CallToolResult:
        """Raises TimeoutError if the worker starts to drain while the call is queued."""
        if self._draining:
            raise TimeoutError
        try:
            arguments = pydantic_core.from_json(call.arguments, allow_inf_nan=False)
        except ValueError as error:
            return failure(f"the call did not run, because its arguments are not valid JSON: {error}")
        if not isinstance(arguments, dict):
            return failure("the call did not run, because its arguments are not a JSON object")

        async def confirm() -> None:
            if waiting not in self._queued_calls:
                raise TimeoutError
            self._queued_calls.discard(waiting)
            await context.write(pb.CallEvent(turn=pb.Turn()))
            await _read_command(context, "go")

        async with asyncio.timeout(None) as waiting:
            self._queued_calls.add(waiting)
            try:
                return await self._dispatcher.call(call.server, call.name, arguments, call.tenant, confirm)
            finally:
                self._queued_calls.discard(waiting)


async def _read_command(context: Context, expected: str) -> pb.CallCommand:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            command = await context.read()
    except TimeoutError:
        await context.abort(grpc.StatusCode.ABORTED, f"`{expected}` did not come in {SILENCE_SECONDS:g} s")
    if not isinstance(command, pb.CallCommand) or command.WhichOneof("command") != expected:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"expected `{expected}`")
    return command


def _result_message(result: CallToolResult) -> pb.CallResult:
    message = pb.CallResult(text=text_of(result), failed=result.is_error)
    if isinstance(result, McpErrorResult):
        if result.http_status is not None:
            message.http_status = result.http_status
        elif result.jsonrpc_code is not None and abs(result.jsonrpc_code) < 1 << 63:
            message.jsonrpc_code = result.jsonrpc_code
    return message


def _residents_message(providers: Iterable[ToolProvider]) -> pb.Residents:
    residents = pb.Residents()
    for it in providers:
        if it.per_tenant and (it.listing.stateful or it.full):
            servers = residents.servers if it.listing.stateful else residents.full_stateless
            servers[it.name].CopyFrom(pb.ResidentTenants(tenants=sorted(it.tenants), full=it.full))
    return residents


def _server_message(provider: ToolProvider, listing: ToolListing) -> pb.ToolServer:
    return pb.ToolServer(
        name=provider.name,
        state=_STATES[listing.state],
        reason=truncate(listing.reason, 2048),
        tools=map(_spec_message, listing.tools),
        per_tenant=provider.per_tenant,
        stateful=provider.per_tenant and listing.stateful,
        full=listing.full,
    )


def _spec_message(tool: Tool) -> pb.ToolSpec:
    annotations = tool.annotations
    return pb.ToolSpec(
        name=tool.name,
        description=tool.description or "",
        input_schema=json.dumps(tool.input_schema, ensure_ascii=False),
        annotations=annotations.model_dump_json(by_alias=True, exclude_none=True) if annotations else "",
    )
