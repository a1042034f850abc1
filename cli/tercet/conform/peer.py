"""A gRPC server from which the worker under test pulls pages."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc

from tercet_core.errors import TercetError
from tercet_core.runtime.tls import PoolCertificate
from tercet_proto.transport import HEARTBEAT_SECONDS, SERVER_OPTIONS, join_address
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(slots=True)
class PeerScript:
    """What the peer sends in reply to one call, and a record of that call."""

    frames: Iterable[pb.KvFrame] = ()
    status: grpc.StatusCode = grpc.StatusCode.OK
    hold: bool = False
    """After the frames, keep the call open for as long as this is true."""
    heartbeats: bool = True
    request: pb.PrefillRequest | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class ScriptedPeer:
    """Plays a prefill worker or a cache peer. The instance id in a request selects its script."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._scripts: dict[str, PeerScript] = {}

    def register(self, script: PeerScript) -> pb.Peer:
        instance = secrets.token_hex(16)
        self._scripts[instance] = script
        return pb.Peer(address=self.address, instance=instance)

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> None:
        if request.instance not in self._scripts:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this is another instance")
        script = self._scripts[request.instance]
        script.request = request
        try:
            for frame in script.frames:
                await context.write(frame)
            while script.hold:
                await asyncio.sleep(HEARTBEAT_SECONDS / 4)
                if script.heartbeats:
                    await context.write(pb.KvFrame())
            if script.status != grpc.StatusCode.OK:
                await context.abort(script.status, "provoked by tercet conform")
        finally:
            script.ended.set()

    async def Describe(self, request: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this peer only sends pages")

    Session = Describe
    Fetch = Prefill


@asynccontextmanager
async def serving_peer(
    host: str, port: int, listen: str | None, tls: PoolCertificate | None
) -> AsyncIterator[ScriptedPeer]:
    """The worker is told to dial `host`. Port 0 picks a free one."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    try:
        # Try a plain socket first, since gRPC logs its own errors for an address that is not local.
        socket.create_server((listen or host, port), family=_family(listen or host, port)).close()
        address = join_address(listen or host, port)
        if tls:
            credentials = grpc.ssl_server_credentials([(tls.key, tls.chain)], tls.authority, True)
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
    except (OSError, RuntimeError, UnicodeError):
        raise TercetError(
            f"cannot listen on {join_address(listen or host, port)}; "
            "give --dial a free port, and --listen an address of this machine"
        ) from None
    peer = ScriptedPeer(join_address(host, port))
    add_WorkerServicer_to_server(peer, server)  # type: ignore[arg-type]
    await server.start()
    try:
        yield peer
    finally:
        await server.stop(HEARTBEAT_SECONDS)


def _family(host: str, port: int) -> socket.AddressFamily:
    return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
