"""The ASGI middleware, for vLLM's `--middleware`, that shows gateways that a replica's leader is draining.

When only a follower's pod is deleted, the leader's stays in its Service. A draining vLLM aborts each new
request but passes every check, so gateways would go on choosing it.
"""

import os
from pathlib import Path

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet_vllm.launcher import DRAIN_FILE_VARIABLE


class DrainingMiddleware:
    """Refuses new calls once the launcher has created its file, which each of vLLM's API servers can see."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._file = app, Path(os.environ[DRAIN_FILE_VARIABLE])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/metrics" and self._file.exists():
            # If `/health` failed, the kubelet would end the drain. Gateways read its body.
            app = Response("draining", status_code=200 if scope["path"] == "/health" else 503)
        await app(scope, receive, send)
