"""A worker's gRPC server. Calls need the pool's secret, except for health checks.

This is the only module in core that imports gRPC.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from tercet_core.errors import TercetError
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.tls import PoolCertificate
from tercet_core.settings.process import ToolSettings, WorkerSettings
from tercet_proto.transport import SECRET_HEADER, SERVER_OPTIONS, join_address

log = logging.getLogger(__name__)

NOT_A_MEMBER = "the call has none of this pool's secrets"
_CLOSING_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 60.0
_HEALTH = "/grpc.health.v1.Health/"


def offered_secrets(metadata: Iterable[tuple[str, str | bytes]] | None) -> list[str]:
    return [str(value) for name, value in metadata or () if name == SECRET_HEADER]


class _SecretInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the pool's secret, before any of its messages is parsed."""

    def __init__(self, credentials: PoolCredentials) -> None:
        self._credentials = credentials
        self._logged_at = -math.inf

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        offered = offered_secrets(details.invocation_metadata)
        if details.method.startswith(_HEALTH) or self._credentials.admits(offered):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        if (now := time.monotonic()) > self._logged_at + _LOG_INTERVAL_SECONDS:
            self._logged_at = now
            log.warning("refused %s: %s", context.peer(), NOT_A_MEMBER)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, NOT_A_MEMBER)


class GrpcServer:
    """A worker's gRPC port and, with TLS, a plaintext port for the kubelet's probes.

    The constructor binds them or raises TercetError. They serve while the context manager is open.
    """

    def __init__(
        self,
        settings: WorkerSettings | ToolSettings,
        credentials: PoolCredentials,
        add_service: Callable[[grpc.aio.Server], None],
        probes: health.aio.HealthServicer,
    ) -> None:
        self._port = settings.port
        main = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[_SecretInterceptor(credentials)])
        add_service(main)
        _bind(main, join_address(settings.host, settings.port), _server_credentials(credentials))
        self._servers = [main]
        if credentials.tls:
            self._servers.append(plain := grpc.aio.server(options=SERVER_OPTIONS))
            _bind(plain, join_address(settings.host, settings.trust.health_port), None)
        for server in self._servers:
            add_HealthServicer_to_server(probes, server)

    async def __aenter__(self) -> None:
        for server in self._servers:
            await server.start()
        log.info("serving on port %d", self._port)

    async def __aexit__(self, *_: object) -> None:
        for server in self._servers:
            await server.stop(_CLOSING_SECONDS)


def _bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> None:
    try:
        server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise TercetError(f"cannot listen on {address}; is the port in use?") from None


def _server_credentials(credentials: PoolCredentials) -> grpc.ServerCredentials | None:
    """gRPC asks before each handshake whether the certificate has been renewed."""
    if (shown := credentials.tls) is None:
        return None

    def configuration(tls: PoolCertificate) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(tls.key, tls.chain)], tls.authority)

    def renewed() -> Any:
        nonlocal shown
        if (tls := credentials.tls) is None or tls is shown:
            return None
        shown = tls
        return configuration(tls)

    initial = configuration(shown)
    return grpc.dynamic_ssl_server_credentials(initial, renewed, require_client_authentication=True)
