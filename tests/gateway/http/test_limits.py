"""Each limit on a request holds in every API: at it the request is read, and past it the error says why."""

import asyncio
import gzip
import json
import random
import threading
import zlib
from contextlib import closing
from http.client import HTTPConnection

import pytest

from gateway.harness import http
from support.processes import SMOL, running_pool
from tercet_gateway.http.common.body import MAX_BODY_BYTES, MAX_BRACKETS, MAX_COLONS, MAX_COMMAS, MAX_DEPTH
from tercet_gateway.http.common.parameters import MAX_MESSAGES, MAX_STOPS
from tercet_gateway.http.common.tools import MAX_TOOLS
from tercet_gateway.http.completions.request import MAX_CHOICES
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.grammar.schemas import MAX_SCHEMA_DEPTH
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.prompt.template import TemplateOptions
from tercet_gateway.text.threads import run_in_thread
from tercet_gateway.types.errors import RequestError

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def gateway():
    with running_pool([SMOL.model_copy(update={"max_context": 2048})], prefill=0) as pool:
        yield pool.gateway


def body(path, messages=(HI,), schemas=(), **fields):
    tools = [
        {
            CHAT: {"type": "function", "function": {"name": f"f{number}", "parameters": schema}},
            RESPONSES: {"type": "function", "name": f"f{number}", "parameters": schema},
            MESSAGES: {"name": f"f{number}", "input_schema": schema},
        }[path]
        for number, schema in enumerate(schemas)
    ]
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return {"model": "smol", names[0]: messages, names[1]: 1, "tools": tools, **fields}


def outcome(gateway, path, *arguments, **fields):
    reply = http.post(gateway.url + path, json=body(path, *arguments, **fields), timeout=120)
    return reply.status_code, "" if reply.is_success else reply.json()["error"]["message"]


def nested(levels, key="a"):
    return {key: nested(levels - 1, key)} if levels > 1 else {}


@pytest.mark.parametrize("path", PATHS)
def test_counts(gateway, path):
    for past, limit in [
        ({"messages": [HI] * (MAX_MESSAGES + 1)}, MAX_MESSAGES),
        ({"schemas": [{"type": "object"}] * (MAX_TOOLS + 1)}, MAX_TOOLS),
    ]:
        status, message = outcome(gateway, path, **past)
        assert (status, str(limit) in message) == (400, True), message
        status, message = outcome(gateway, path, **{name: it[1:] for name, it in past.items()})
        assert (status, "context" in message or "too long" in message) == (400, True), message


@pytest.mark.parametrize(
    ("path", "name", "limit"),
    [(CHAT, "n", MAX_CHOICES), (CHAT, "stop", MAX_STOPS), (MESSAGES, "stop_sequences", MAX_STOPS)],
)
def test_stops_and_choices(gateway, path, name, limit):
    at, past = ({name: n if name == "n" else [f"stop {i}" for i in range(n)]} for n in (limit, limit + 1))
    assert outcome(gateway, path, **at) == (200, "")
    status, message = outcome(gateway, path, **past)
    assert (status, str(limit) in message) == (400, True), message


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("sign", "limit"), [("[", MAX_BRACKETS), ("{", MAX_BRACKETS), (":", MAX_COLONS), (",", MAX_COMMAS)]
)
def test_a_body_of_too_many_values_is_not_parsed(gateway, path, sign, limit):
    status, message = outcome(gateway, path, [HI | {"content": sign * limit}])
    assert (status, f"{limit:,}" in message) == (413, True), message
    assert outcome(gateway, path, [HI | {"content": sign * (limit - 20)}])[0] == 400


@pytest.mark.parametrize("path", PATHS)
def test_depth(gateway, path):
    def schema(levels):
        return {"type": "object", "properties": {"a": nested(levels - 2, "items")}}

    assert outcome(gateway, path, schemas=[schema(MAX_SCHEMA_DEPTH)]) == (200, "")
    for levels, limit in [(MAX_SCHEMA_DEPTH + 1, MAX_SCHEMA_DEPTH), (MAX_DEPTH - 5, MAX_SCHEMA_DEPTH)]:
        status, message = outcome(gateway, path, schemas=[schema(levels)])
        assert (status, f"over {limit} levels" in message) == (400, True), message
    status, message = outcome(gateway, path, schemas=[schema(MAX_DEPTH)])
    assert (status, f"over {MAX_DEPTH} levels" in message) == (400, True), message


@pytest.mark.parametrize("levels", [MAX_DEPTH - 10, MAX_DEPTH, MAX_DEPTH + 10])
def test_arguments_of_any_depth_are_taken_as_history(gateway, levels):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps(nested(levels))}}
    history = [HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    assert outcome(gateway, CHAT, history) == (200, "")


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_counts_at_its_full_size(gateway, encoding, pack):
    text = json.dumps(body(CHAT)).encode()
    for size, status in [(MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413), (8 * MAX_BODY_BYTES, 413)]:
        headers = {"Content-Encoding": encoding}
        reply = http.post(gateway.url + CHAT, content=pack(text.ljust(size)), headers=headers)
        assert reply.status_code == status


def test_the_rest_of_a_refused_body_is_not_inflated(gateway):
    """Damage far past the limit would otherwise be found, and end the connection."""
    damaged = gzip.compress(b" " * 4 * MAX_BODY_BYTES)[:-8] + b"no check"
    with closing(HTTPConnection(gateway.address)) as connection:
        for path, status in [(CHAT, 413), ("/nowhere", 404)] * 2:
            connection.request("POST", path, damaged, {"Content-Encoding": "gzip"})
            with connection.getresponse() as reply:
                assert (reply.status, b"error" in reply.read()) == (status, True)


@pytest.mark.parametrize(("encoding", "end"), [("gzip", -4), ("br", None), ("zstd", None)])
def test_a_body_that_cannot_be_inflated_is_refused(gateway, encoding, end):
    packed = gzip.compress(json.dumps(body(CHAT)).encode())[:end]
    assert (
        http.post(gateway.url + CHAT, content=packed, headers={"Content-Encoding": encoding}).status_code
        == 400
    )


def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenised(model_text, monkeypatch):
    context, text = 100_000, "Any words at all. " * 60_000
    given, encode = [], model_text.tokenizer._encode

    def counting(text, **options):
        given.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(model_text.tokenizer, "_encode", counting)
    with pytest.raises(RequestError, match="maximum context length"):
        model_text.encode_prompt(text, context)
    assert max(given) <= 65_536
    assert sum(given) < len(text) / 2
    counted = model_text.count_chat([ChatMessage("user", (text,))], context, (), TemplateOptions())
    assert max(given) <= 65_536
    assert counted == pytest.approx(len(encode(text)), rel=0.01)


@pytest.mark.parametrize(("share", "most"), [(0.7, 1), (1, 1.5)])
def test_little_of_a_long_prompt_that_fits_is_tokenised_twice(text_folders, monkeypatch, share, most):
    model = ModelText(text_folders["byte-level"], "test")
    context, given, encode = 100_000, [], model.tokenizer._encode
    text = " the" * int(share * context)

    def counting(text, **options):
        given.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(model.tokenizer, "_encode", counting)
    assert model.encode_prompt(text, context) == encode(text)
    assert sum(given) <= most * len(text)


async def test_a_request_that_is_cancelled_ends_only_with_its_thread():
    begun, gate = threading.Event(), threading.Event()
    task = asyncio.create_task(run_in_thread(lambda: begun.set() or gate.wait(20)))
    await asyncio.to_thread(begun.wait)
    task.cancel()
    await asyncio.wait([task], timeout=0.1)
    assert not task.done()
    gate.set()
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("seed", range(3))
def test_no_prompt_that_fits_is_taken_for_too_long(model_text, seed):
    vocabulary, chance = model_text.tokenizer, random.Random(seed)
    control = vocabulary.piece(min(vocabulary.special)).decode()
    parts = [" " * 900, "-" * 700, "\n" * 200, " international", "\N{SNOWMAN}", control]
    text = vocabulary.protect("".join(chance.choices(parts, k=700)))
    assert not vocabulary.surely_exceeds(text, len(vocabulary.encode_chat(text)))
    assert vocabulary.surely_exceeds(text, 1000)
