"""Finds a server's model, context and accepted request format, by sending a few very short requests."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from tercet.bench.client import BenchClient, BenchTarget
from tercet.bench.prompts import TOKEN_IDS, random_tokens, tokens_to_words
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.settings import BenchSettings
from tercet.bench.stream import StreamError
from tercet_core.errors import TercetError
from tercet_core.runtime.logs import printable

# Servers name the context length differently.
_CONTEXT_KEYS = ("max_model_len", "context_length", "context_window", "max_context_length", "n_ctx")
_NO_KEY = ("HTTP 401", "HTTP 403")
_NO_ENDPOINT = ("HTTP 404", "HTTP 405", "HTTP 501")
_BUSY = ("HTTP 429", "HTTP 502", "HTTP 503", "HTTP 504")
# These errors are not about the request's format, so they must not lead to trying a simpler one.
_UNREACHABLE = ("cannot connect", "timed out", "HTTP 3", *_NO_KEY, *_BUSY)
_LIST_SECONDS = 30.0
_FEW_WORDS, _MANY_WORDS = 8, 64


async def probe_all(given: list[BenchTarget], settings: BenchSettings, api: str | None) -> list[BenchTarget]:
    """Probes the servers, and makes them take the same prompts: if one needs text, all get the same text."""
    chat = api == "chat" if api else settings.load == "agents"
    apis = (chat,) if api else (chat, not chat)
    try:
        found = [await _probe(server, apis, settings.timeout) for server in given]
        if len({server.chat for server in found}) > 1:  # Try for one API that all servers have.
            found = [await _probe(server, apis[::-1], settings.timeout) for server in given]
    except TercetError as error:
        raise TercetError(printable(str(error))) from None
    ids = all(server.token_ids for server in found)
    per_word = max(server.tokens_per_word for server in found)
    added = max(server.added_tokens for server in found)
    return [replace(server, token_ids=ids, tokens_per_word=per_word, added_tokens=added) for server in found]


async def _probe(server: BenchTarget, chat: Sequence[bool], timeout: float) -> BenchTarget:
    """Fills in a target's details. Its `model` may be empty. `chat` lists the APIs to try, in order."""
    server = await _with_model(server, timeout)
    server, few = await _with_dialect(server, chat, timeout)
    many = await _send(server, _words(_MANY_WORDS), timeout)
    if many.ok and many.prompt_tokens > few.prompt_tokens > 0:
        per_word = (many.prompt_tokens - few.prompt_tokens) / (_MANY_WORDS - _FEW_WORDS)
        added = max(0, round(few.prompt_tokens - per_word * _FEW_WORDS))
        server = replace(server, tokens_per_word=per_word, added_tokens=added)
    ids = [*random_tokens(secrets.token_hex(), _FEW_WORDS), TOKEN_IDS[-1]]
    return replace(server, token_ids=not server.chat and (await _send(server, ids, timeout)).ok)


async def _with_model(server: BenchTarget, timeout: float) -> BenchTarget:
    try:
        async with BenchClient(server, min(timeout, _LIST_SECONDS)) as client:
            models = _listed(await client.models())
        cause = "it lists no models"
    except StreamError as error:
        models, cause = {}, str(error)
    if cause.startswith(_UNREACHABLE):
        raise _failure(server, cause)
    if not models and not server.model:
        raise TercetError(f"{server.base}/models: {cause}; check the URL, or name a model with --model")
    model = server.model or next(iter(models))
    return replace(server, model=model, context=server.context or _context(models.get(model, {})))


def _listed(reply: Any) -> dict[str, dict[str, Any]]:
    models = reply.get("data") if isinstance(reply, dict) else reply
    if not isinstance(models, list):
        return {}
    return {it["id"]: it for it in models if isinstance(it, dict) and type(it.get("id")) is str}


def _context(model: dict[str, Any]) -> int | None:
    meta = model.get("meta")
    fields = model | meta if isinstance(meta, dict) else model
    keys = (*_CONTEXT_KEYS, "n_ctx_train")  # The training length is the last resort.
    return next((n for key in keys if type(n := fields.get(key)) is int and n > 1), None)


async def _with_dialect(
    server: BenchTarget, apis: Sequence[bool], timeout: float
) -> tuple[BenchTarget, RequestRecord]:
    causes = []
    for chat in apis:
        for dialect in _dialects(replace(server, chat=chat)):
            record = await _send(dialect, _words(_FEW_WORDS), timeout)
            if record.error is None:
                return dialect, record
            if record.error.startswith(_NO_ENDPOINT):
                break
        causes.append(str(record.error))
    raise _failure(server, min(causes, key=lambda cause: cause.startswith(_NO_ENDPOINT)))


def _dialects(server: BenchTarget) -> Iterator[BenchTarget]:
    """The request formats to try, from the one that measures best to the most widely accepted."""
    limits = ("max_tokens", "max_completion_tokens") if server.chat else ("max_tokens",)
    for options, ignore_eos, limit in product((True, False), (True, False), limits):
        yield replace(server, stream_options=options, ignore_eos=ignore_eos, limit_field=limit)


def _words(count: int) -> str:
    return tokens_to_words(random_tokens(secrets.token_hex(), count))


async def _send(server: BenchTarget, prompt: str | list[int], timeout: float) -> RequestRecord:
    async with BenchClient(server, timeout) as client:
        record = await client.send(BenchRequest(prompt, 2))
    if record.error and record.error.startswith(_UNREACHABLE):
        raise _failure(server, record.error)
    return record


def _failure(server: BenchTarget, cause: str) -> TercetError:
    hint = "; give its key with --api-key" if cause.startswith(_NO_KEY) else ""
    if cause.startswith(_BUSY):
        hint = "; try again when it is ready and idle"
    return TercetError(f"{server.url}: {cause}{hint}")
