"""Sends one streamed request and times it. A failure is stored in the request's record, not raised.

Each request opens its own connection, with no connection limit and no retry, so that no wait or failure is
hidden from the measurement.
"""

import asyncio
import os
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
from pydantic_core import from_json, to_json

from tercet.bench.prompts import tokens_to_words
from tercet.bench.request import BenchChat, BenchRequest, RequestRecord
from tercet.bench.stream import MAX_EVENT_BYTES, CompletionStreamParser, StreamError, error_message

MAX_CAUSE_CHARACTERS = 300


@dataclass(frozen=True)
class BenchTarget:
    """A server under test: its address, and the request format that `probe_all` found it to accept."""

    url: str
    """With or without /v1."""
    model: str
    name: str = ""
    context: int | None = None
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to every request. Like the key, their values are never printed or saved."""
    chat: bool = False
    token_ids: bool = True
    ignore_eos: bool = True
    stream_options: bool = True
    limit_field: str = "max_tokens"
    tokens_per_word: float = 1.0
    added_tokens: int = 0
    """The tokens that the server adds to a text prompt, for a chat template or a start token."""
    fields: Mapping[str, object] = field(default_factory=dict)
    """Added to every request's body."""

    @property
    def base(self) -> str:
        url = self.url.rstrip("/")
        return url if "/v1/" in url.partition("//")[2] + "/" else f"{url}/v1"


def request_body(server: BenchTarget, request: BenchRequest) -> dict[str, Any]:
    body: dict[str, Any] = {"model": server.model, "stream": True, "temperature": 0}
    body[server.limit_field] = request.output_tokens
    if server.stream_options:
        body["stream_options"] = {"include_usage": True}
    if server.ignore_eos:
        body["ignore_eos"] = True
    prompt = request.prompt
    if not isinstance(prompt, str | BenchChat):
        if server.token_ids and not server.chat:
            return {**body, "prompt": list(prompt), **server.fields, **request.sampling}
        prompt = tokens_to_words(prompt[: max(1, len(prompt) - server.added_tokens)], server.tokens_per_word)
    turns = prompt.turns if isinstance(prompt, BenchChat) else (prompt,)
    if server.chat:
        body["messages"] = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    else:
        body["prompt"] = "".join(turns)
    return {**body, **server.fields, **request.sampling}


class BenchClient:
    """An HTTP client for one server, used as an async context manager. `timeout` limits each request."""

    def __init__(self, server: BenchTarget, timeout: float = 600.0) -> None:
        self.server = server
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self.server.api_key:
            headers["Authorization"] = f"Bearer {self.server.api_key}"
        headers |= self.server.headers
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=headers,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(self, request: BenchRequest, record: RequestRecord | None = None) -> RequestRecord:
        """Pass a `record` to give the time that the request was due, or to watch it while it runs."""
        body = to_json(request_body(self.server, request))
        record = record or RequestRecord(time.perf_counter(), request.output_tokens)
        record.sent = time.perf_counter()
        try:
            async with asyncio.timeout(self._timeout):
                await self._stream(body, record)
        except (StreamError, aiohttp.ClientError, OSError) as failure:
            record.error = self._cause(failure)
        record.ended = time.perf_counter()
        return record

    async def models(self) -> Any:
        """The reply of /v1/models. Raises StreamError if the request fails."""
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.get(f"{self.server.base}/models", allow_redirects=False) as response,
            ):
                await _check_status(response)
                return await _read_body(response)
        except (StreamError, aiohttp.ClientError, OSError) as failure:
            raise StreamError(self._cause(failure)) from None

    async def _stream(self, body: bytes, record: RequestRecord) -> None:
        url = self.server.base + ("/chat/completions" if self.server.chat else "/completions")
        async with self._session.post(url, data=body, allow_redirects=False) as response:
            await _check_status(response)
            if response.content_type in ("application/json", "text/html"):
                raise StreamError(f"the reply is not a stream: {error_message(await _read_body(response))}")
            stream, read, clock = CompletionStreamParser(record), response.content.readany, time.perf_counter
            while not stream.done and (data := await read()):
                stream.feed(data, clock())
            stream.close(clock())

    def _cause(self, failure: Exception) -> str:
        match failure:
            case StreamError():
                cause = str(failure)
            case aiohttp.ClientConnectorError(os_error=error):
                plain = error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError)
                cause = f"cannot connect: {os.strerror(error.errno or 0) if plain else error}"
            case TimeoutError():
                cause = f"timed out after {self._timeout:g} s"
            case aiohttp.ClientPayloadError():
                cause = "the stream was cut off"
            case _:
                cause = f"the connection failed: {failure}"
        if self.server.api_key:  # Some servers repeat a key that they refuse.
            cause = cause.replace(self.server.api_key, "[key]")
        if isinstance(failure, StreamError):
            cause = _redact_headers(cause, self.server.headers)
        return " ".join(cause.split())[:MAX_CAUSE_CHARACTERS]


def _redact_headers(cause: str, headers: Mapping[str, str]) -> str:
    """Redacts header values. It spares the status and parts of words, since a value may be as short as 1."""
    for name, value in headers.items():
        secret = f"{re.escape(value)}|{re.escape(value.split()[-1])}"  # A token may come without its scheme.
        cause = re.sub(rf"(?<!\w)(?<!^HTTP )(?:{secret})(?!\w)", f"[{name}]", cause)
    return cause


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        moved = response.headers.get("Location")
        message = f"moved to {moved}" if moved else error_message(await _read_body(response))
        raise StreamError(f"HTTP {response.status}: {message or response.reason}")


async def _read_body(response: aiohttp.ClientResponse) -> Any:
    body = b""
    while len(body) < MAX_EVENT_BYTES and (data := await response.content.readany()):
        body += data
    with suppress(ValueError):
        return from_json(body)
    return body.decode(errors="replace")
