"""The settings of the proxy that gives a vLLM server mutual TLS."""

from tercet_core.settings.process import HTTP_PORT, ModelSettings, ServerSettings

PROXY_ROLE = "vllm-proxy"
"""The argument of `tercet run` that starts the proxy, and the name of its container."""
KEY_VARIABLE = "VLLM_API_KEY"
"""Where the proxy reads the API key of the server behind it."""
UPSTREAM_HOST = "127.0.0.1"
UPSTREAM_PORT = 8001
"""Where a vLLM server listens behind the proxy."""
ALIVE_PATH = "/healthz"
"""The proxy's own health check, on the metrics port. vLLM's is at `/health`."""


class ProxySettings(ServerSettings):
    """The proxy's ports and credentials."""

    models: tuple[ModelSettings, ...] = ()
    port: int = HTTP_PORT
    vllm_port: int = UPSTREAM_PORT
