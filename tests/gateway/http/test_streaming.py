"""Text is written directly to a client that keeps up. However a client reads, it gets the same text."""

import asyncio
import gc
import json
import socket
import weakref
from http.client import HTTPResponse

import aiohttp
import pytest

from gateway.harness import events, eventually, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from support.processes import SMOL
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.serving.request_output import RequestOutput
from tercet_gateway.text.tokenizer import ModelTokenizer

BODY = {"model": "smol", "prompt": "a", "stream": True}


@pytest.fixture(scope="module")
def vocabulary():
    return ModelTokenizer(fetch_model(SMOL, weights=False) / "tokenizer.json")


@pytest.fixture
async def pool():
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as gateway:
        await gateway.ready()
        yield gateway, decode


def text_of(stream, choice=0):
    *chunks, last = events(stream)
    assert last == "[DONE]"
    return "".join(c["text"] for chunk in chunks for c in chunk["choices"] if c["index"] == choice)


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
async def test_choices_read_the_same_in_each_version_of_http(pool, vocabulary, version):
    gateway, decode = pool
    text = 'She said "日本語 🦜",\nand left.'
    async with aiohttp.ClientSession(str(gateway.http.base_url), version=version) as client:
        asking = asyncio.ensure_future(client.post("/v1/completions", json={**BODY, "n": 2}))
        for _ in range(2):
            start = await decode.next_start()
            for token in vocabulary.encode_prompt(text):
                decode.send(start, tokens=[token])
                await asyncio.sleep(0.002)
            decode.send(start, finish="FINISH_LENGTH")
        stream = await (await asking).text()
    assert [text_of(stream, choice) for choice in range(2)] == [text, text]


async def test_a_client_that_stops_reading_later_gets_everything_in_fewer_events(pool, vocabulary):
    gateway, decode = pool
    longest = max(range(20_000), key=lambda token: len(vocabulary.piece(token)))
    batches = [[1000 + number, *[longest] * 500] for number in range(600)]
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", gateway.http.base_url.port))
        body = json.dumps(BODY)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        start = await decode.next_start()
        for batch in batches:
            decode.send(start, tokens=batch)
        decode.send(start, finish="FINISH_LENGTH")
        total = sum(map(len, batches))
        await eventually(lambda: gateway.metric("tercet_gateway_tokens_total", kind="output") == total, "all")
        reply = HTTPResponse(client)
        await asyncio.to_thread(reply.begin)
        stream = (await asyncio.to_thread(reply.read)).decode()
    expected = b"".join(vocabulary.piece(token) for batch in batches for token in batch)
    assert text_of(stream) == expected.decode(errors="replace")
    assert len(events(stream)) < len(batches)


async def test_a_failure_comes_after_all_the_text_before_it(pool):
    gateway, decode = pool
    asking = asyncio.create_task(gateway.http.post("/v1/completions", json=BODY))
    decode.send(start := await decode.next_start(), tokens=[81])
    await asyncio.sleep(0.05)
    decode.send(start, tokens=[82, 83], failure={"code": "CODE_INVALID", "message": "no more"})
    *chunks, last = events((await asking).text)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["a", "bc"]
    assert last["error"]["message"] == "no more"


@pytest.mark.parametrize("stream", [True, False])
async def test_an_answer_is_freed_without_the_collector(pool, monkeypatch, stream):
    gateway, decode = pool
    alive, start = weakref.WeakSet(), RequestOutput.start
    monkeypatch.setattr(RequestOutput, "start", lambda answer: (alive.add(answer), start(answer)))
    gc.disable()
    try:
        reply = gateway.complete([1], n=2, stream=stream)
        await decode.answer()
        assert alive
        await decode.answer()
        await reply
        await eventually(lambda: not alive, "the answer to be freed", 3)
    finally:
        gc.enable()
