"""HTTP calls to one vLLM server."""

import asyncio
import json
import os
import secrets
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from typing import Any

import aiohttp

from tercet_gateway.clients.lines import read_lines
from tercet_gateway.clients.transports import WorkerTransport
from tercet_gateway.clients.vllm import images
from tercet_gateway.clients.vllm.messages import MALFORMED, Json
from tercet_proto.transport import REQUEST_HEADER, SECRET_HEADER, SECRET_REFUSED

_DRAINING = b"draining"
"""The body of `/health` from a replica's leader that drains. See `tercet_vllm.draining`."""
_KEEPALIVE_SECONDS = 2.0
"""Less than vLLM's 5 s, so that no request is sent on a connection that it is closing."""
_MESSAGE_CHARACTERS = 300
_INLINE_BYTES = 1 << 18


class VllmCallError(Exception):
    """Any failure of a call to a vLLM server."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        """`status` is the server's, in a reply or in a stream's error event. None: the connection failed."""
        super().__init__(reason)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """The server blames the request, so another would refuse it too."""
        return self.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)


class VllmApi:
    """The HTTP connection pool and credentials for one vLLM server."""

    _transport: WorkerTransport
    """The last transport on which it answered, so that no prompt goes in plaintext to a TLS server."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.chunks = 0
        """The chunks and embeddings that it has sent. They show that it is alive when too busy for a poll."""
        self._key = ""
        """The API key that it last accepted in plaintext. vLLM knows only the secret that it started with."""
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
        )

    async def close(self) -> None:
        await self._client.close()

    async def check_health(self, transport: WorkerTransport) -> bool:
        """Whether it says that it drains. Call this first: later calls use the transport if it answers."""
        async with self._call("/health", probe=transport) as reply:
            self._transport = transport
            return await reply.read() == _DRAINING

    async def get(self, path: str) -> str:
        async with self._call(path) as reply:
            return await reply.text()

    async def log_in(self) -> str:
        """Finds which of the pool's secrets is its key, and returns its list of models."""
        *others, last = dict.fromkeys(filter(None, (self._key, *self._transport.secrets))) or [""]
        for self._key in others:
            try:
                return await self.get("/v1/models")
            except VllmCallError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
        self._key = last
        return await self.get("/v1/models")

    async def complete(self, body: Json, request_id: str = "", engine: int | None = None) -> Json:
        return await self.post(*_completion_call(body), request_id, engine)

    async def post(self, path: str, body: Json, request_id: str = "", engine: int | None = None) -> Json:
        async with self._call(path, body, request_id, engine) as reply:
            answer: Json = await reply.json()
            return answer

    @asynccontextmanager
    async def stream(
        self, body: Json, request_id: str = "", engine: int | None = None
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """Leaving early closes the connection, which makes vLLM abort the request."""
        async with self._call(*_completion_call(body), request_id, engine) as reply:
            chunks = self._chunks(reply.content)
            yield (images.completion_chunk(it) async for it in chunks) if "images" in body else chunks

    @asynccontextmanager
    async def subscribe(self, path: str, seconds: float) -> AsyncIterator[AsyncIterator[Json]]:
        """A stream that is no sequence's. It does not count in `chunks`, since it shows no progress."""
        with as_call_errors():  # It includes a timeout, which is an OSError.
            async with asyncio.timeout(seconds), self._call(path) as reply:
                yield (json.loads(line.removeprefix(b"data: ")) async for line in read_lines(reply.content))

    @asynccontextmanager
    async def _call(
        self,
        path: str,
        body: Json | None = None,
        request_id: str = "",
        engine: int | None = None,
        probe: WorkerTransport | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A GET, or a POST of `body`, for the data-parallel `engine` if there is one.

        `probe` is a transport to try out, on which no API key is sent.
        """
        transport, headers = probe or self._transport, list[tuple[str, str]]()
        if not transport.listed:
            raise VllmCallError("its transport is no longer listed")
        if transport.tls:
            headers += [(SECRET_HEADER, secret) for secret in transport.secrets]
        elif self._key and not probe:
            headers.append(("Authorization", f"Bearer {self._key}"))
        if request_id:  # vLLM keys its state by this id, so it must differ for each call.
            headers.append((REQUEST_HEADER, f"{request_id}-{secrets.token_hex(4)}"))
        if engine is not None:
            headers.append(("X-data-parallel-rank", str(engine)))
        method, url = "POST" if body else "GET", f"{transport.scheme}://{self._address}{path}"
        with as_call_errors():
            async with self._client.request(
                method, url, json=body, headers=headers, allow_redirects=False, **transport.http_options()
            ) as reply:
                if reply.status != 200:
                    raise VllmCallError(_error_message(reply.status, await reply.text()), reply.status)
                yield reply

    async def _chunks(self, content: aiohttp.StreamReader) -> AsyncIterator[Json]:
        async for line in read_lines(content):
            if line.startswith(b"data: {"):
                self.chunks += 1
                data = line[len(b"data: ") :]
                chunk = json.loads(data) if len(data) < _INLINE_BYTES else await _parse_in_thread(data)
                if error := chunk.get("error"):
                    raise VllmCallError(error["message"][:_MESSAGE_CHARACTERS], error["code"])
                yield chunk


def _completion_call(body: Json) -> tuple[str, Json]:
    return (
        (images.GENERATE_PATH, images.generate_body(body)) if "images" in body else ("/v1/completions", body)
    )


async def _parse_in_thread(data: bytes) -> Any:
    """The hook is Python code, in which the thread can give up the GIL. The C parser alone never would."""
    return await asyncio.to_thread(json.loads, data, object_hook=lambda it: it)


@contextmanager
def as_call_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        raise VllmCallError(f"its connection failed ({_cause(error)})") from None
    except MALFORMED as error:
        raise VllmCallError(f"its reply is of no use: {error}", 200) from None


def _cause(error: Exception) -> str:
    if isinstance(error.__cause__, ssl.SSLError):
        return str(error.__cause__)
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__


def _error_message(status: int, text: str) -> str:
    if status == HTTPStatus.UNAUTHORIZED:
        return SECRET_REFUSED
    try:
        return str(json.loads(text)["error"]["message"])[:_MESSAGE_CHARACTERS]
    except MALFORMED:
        return f"it answered with status {status}"
