"""An attempt that failed leaves nothing behind, without help from the garbage collector."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import pytest

from support.processes import free_port
from tercet_gateway.clients.dialer import Dialer
from tercet_proto.transport import open_channel
from tercet_proto.v1 import tools_pb2
from tercet_proto.v1.tools_pb2_grpc import ToolsStub
from tercet_proto.v1.worker_pb2_grpc import WorkerStub


@pytest.mark.parametrize(
    "call",
    [lambda it: ToolsStub(it).Watch(tools_pb2.WatchRequest()), lambda it: WorkerStub(it).Session()],
    ids=["watch", "session"],
)
async def test_a_failed_call_is_freed_at_once(call):
    """While the call lives, gRPC keeps its closed channel connecting, and the worker gets a stray socket."""
    dialer = Dialer("worker", None)
    dialer.transport = SimpleNamespace(listed=True)

    async def attempt():
        async with open_channel(f"127.0.0.1:{free_port()}") as channel:
            stream = call(channel)
            assert "cannot be reached" in await dialer.read(stream, lambda _: None, lambda: True)
            return weakref.ref(stream)

    gc.disable()
    try:
        stream = await attempt()
        await asyncio.sleep(0.1)
        assert stream() is None
    finally:
        gc.enable()
