"""gRPC settings and timings that both ends of a call must agree on."""

import grpc

HEARTBEAT_SECONDS = 1.0
"""The longest that a worker stays silent on a Session or Prefill call."""

SILENCE_SECONDS = 5.0
"""After this long without a message, a caller takes the worker for dead."""

MAX_MESSAGE_BYTES = 16 << 20
"""Room for a prompt of millions of tokens. KV frames are far smaller."""

MAX_ARGUMENT_BYTES = 4 << 20
"""Of a tool call, and of a whole request for `/mcp`."""

TENANT_HEADER = "x-tercet-tenant"
"""In which a gateway names the tenant to a tool worker's MCP server, percent-encoded."""

SERVICE = "tercet.v1.Worker"

_PING_MS = 10_000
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
)


def open_channel(address: str) -> grpc.aio.Channel:
    """A channel to one worker process."""
    return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
