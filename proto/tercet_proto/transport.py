"""The gRPC options, headers and timings that both ends of a call must agree on, and opening a channel."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

import grpc

HEARTBEAT_SECONDS = 1.0
"""The longest that a worker stays silent on a Session or Prefill call."""

SILENCE_SECONDS = 4.0
"""After this long without a message, a caller treats the worker as dead."""

MAX_MESSAGE_BYTES = 16 << 20
"""Enough for a prompt of millions of tokens. KV frames are far smaller."""

MAX_ARGUMENT_BYTES = 4 << 20
"""The limit on a tool call's arguments, and on a whole request to `/mcp`."""

TENANT_HEADER = "x-tercet-tenant"
"""Carries the tenant's name, percent-encoded, from a gateway to a tool worker's MCP server."""

REQUEST_HEADER = "x-request-id"

CALL_HEADER = "x-tercet-mcp-call"
"""Names a call to a tool worker's `/mcp`. A named call keeps running if its connection closes."""

CANCEL_HEADER = "x-tercet-mcp-cancel"
"""Cancels the `/mcp` calls whose names have this prefix. The worker answers 202 and ignores the body."""

SECRET_HEADER = "x-tercet-secret"
"""Carries one of the caller's secrets, in gRPC metadata or to an MCP server. It may be repeated."""

SECRET_REFUSED = "it refuses the pool's secret"
"""The reason to report when a worker accepts none of the caller's secrets."""

SERVICE = "tercet.v1.Worker"

_PING_MS = 10_000
_PENDING_CALLS = 16_384
_SHARED = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", _PING_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
)
CHANNEL_OPTIONS = (
    *_SHARED,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 150),
    # A new channel must not inherit the back-off of a process that had this address before.
    ("grpc.use_local_subchannel_pool", 1),
    # Workers are reached directly, whatever proxy the environment names for downloads.
    ("grpc.enable_http_proxy", 0),
)
SERVER_OPTIONS = (
    *_SHARED,
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    # Otherwise a second worker could bind a taken port and get half of its calls.
    ("grpc.so_reuseport", 0),
    # The event loop accepts calls one by one. By default, gRPC cancels some once 1,000 are waiting.
    ("grpc.server.max_pending_requests", _PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
    # No "grpc.max_concurrent_streams": all calls to a worker share one connection, and by default it has no
    # limit. A call held back by one would get no heartbeats, and its caller would treat the worker as dead.
)


class ChannelCertificate(Protocol):
    """The certificate, key and authority that a channel needs for mutual TLS."""

    @property
    def name(self) -> str: ...
    @property
    def authority(self) -> bytes: ...
    @property
    def chain(self) -> bytes: ...
    @property
    def key(self) -> bytes: ...


class ChannelCredentials(Protocol):
    """A caller's secrets and certificate. Core implements it, and this package cannot import core."""

    @property
    def secrets(self) -> Sequence[str]: ...
    @property
    def tls(self) -> ChannelCertificate | None: ...


def open_channel(address: str, credentials: ChannelCredentials | None = None) -> grpc.aio.Channel:
    """Opens a channel to one worker. Each call sends the current secrets; the certificate is fixed."""
    if credentials and (tls := credentials.tls):
        ssl = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.chain)
        options = (*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", tls.name))
        channel = grpc.aio.secure_channel(address, ssl, options)
    else:
        channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    return cast(grpc.aio.Channel, _AuthenticatedChannel(channel, credentials)) if credentials else channel


class _AuthenticatedChannel:
    """A channel that adds the pool's secrets to each call.

    gRPC's own interceptors would pass each message of a stream through an extra queue and task.
    """

    def __init__(self, channel: grpc.aio.Channel, credentials: ChannelCredentials) -> None:
        self._channel = channel
        self._credentials = credentials
        self.close = channel.close

    async def __aenter__(self) -> object:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __getattr__(self, kind: str) -> Any:
        """Wraps `unary_unary` and the other factories of calls."""

        def method(*names: Any, **codecs: Any) -> Any:
            call = getattr(self._channel, kind)(*names, **codecs)
            return lambda *request, **options: call(*request, metadata=self._metadata(), **options)

        return method

    def _metadata(self) -> list[tuple[str, str]]:
        return [(SECRET_HEADER, secret) for secret in self._credentials.secrets]


def describe_rpc_error(error: grpc.aio.AioRpcError, *, connected: bool) -> str:
    """Why a call ended, for a log. A failed connection keeps gRPC's details, which may name a TLS error."""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return SECRET_REFUSED
    if connected:
        return f"its connection broke ({error.code().name})"
    return f"it cannot be reached ({(error.details() or '').rpartition('last error: ')[2][:300]})"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
