"""The ASGI middleware, for vLLM's `--middleware`, that demands the API key on every route.

vLLM checks its key only under a few prefixes, and some other routes run the model. That matters where the
server's loopback is its node's.
"""

import hmac
import os

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_KEY_VARIABLE = "VLLM_API_KEY"
_PUBLIC_PATHS = ("/health", "/metrics")


class ApiKeyMiddleware:
    """Admits the kubelet's probes and Prometheus, and otherwise only requests with the key."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _PUBLIC_PATHS or has_key(scope):
            await self._app(scope, receive, send)
        else:
            await Response(status_code=401)(scope, receive, send)


def has_key(scope: Scope) -> bool:
    """With no key, nobody is admitted."""
    key, given = os.environ.get(_KEY_VARIABLE), dict(scope["headers"]).get(b"authorization", b"")
    return bool(key) and hmac.compare_digest(given, f"Bearer {key}".encode())
