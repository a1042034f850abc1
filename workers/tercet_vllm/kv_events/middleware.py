"""The ASGI middleware, for vLLM's `--middleware`, that serves a server's page keys to gateways.

With data parallelism several API processes share the port. The first to take a lock runs the `Reporter`, and
each passes on what that writes.
"""

import asyncio
import fcntl
import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path

import uvicorn
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet_vllm.api_key import has_key
from tercet_vllm.kv_events.reporter import Reporter
from tercet_vllm.kv_events.subscriber import log

PATH = "/v1/tercet/kv_pages"
SETTINGS_VARIABLE = "TERCET_KV_EVENTS"
"""JSON with the publisher's `endpoint` and `replay`, the number of `engines`, and the reporter's `socket`."""
STREAM_SECONDS = 300.0
"""A reader then has to come back, and so show a secret that is still valid."""
_CHECK_SECONDS = 0.5
_READ_BYTES = 1 << 16


class KvPagesMiddleware:
    """Answers `PATH`, and passes on everything else."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._settings = json.loads(os.environ[SETTINGS_VARIABLE])
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._task = self._task or asyncio.create_task(_report(**self._settings))  # At the server's start.
        if scope["type"] != "http" or scope["path"] != PATH:
            await self._app(scope, receive, send)
        elif has_key(scope):  # vLLM puts a `--middleware` outside its own check of the key.
            await self._stream(scope, receive, send)
        else:
            await Response(status_code=401)(scope, receive, send)

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reader, writer = await asyncio.open_unix_connection(self._settings["socket"])
        except OSError:
            await Response(status_code=503)(scope, receive, send)
            return
        with closing(writer):
            stream = _until_stopped(reader, scope["app"].state.server)
            await StreamingResponse(stream, media_type="text/event-stream")(scope, receive, send)


async def _report(endpoint: str, replay: str, engines: int, socket: str) -> None:
    try:
        with Path(f"{socket}.lock").open("w") as lock:  # noqa: ASYNC230
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            await Reporter(endpoint, replay, engines).run(socket)
    except BlockingIOError:
        pass  # Another API process has the lock.
    except Exception:
        log.exception("Gateways will estimate what this server caches, since its KV events are not read")


async def _until_stopped(reader: asyncio.StreamReader, server: uvicorn.Server) -> AsyncIterator[bytes]:
    """The server would wait for an open stream before it exits."""
    ends = time.monotonic() + STREAM_SECONDS
    while not (server.should_exit or reader.at_eof()) and time.monotonic() < ends:
        try:
            data = await asyncio.wait_for(reader.read(_READ_BYTES), _CHECK_SECONDS)
        except asyncio.TimeoutError:
            continue
        yield data
