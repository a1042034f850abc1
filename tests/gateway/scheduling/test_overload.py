"""More work than there is room for, more connections than a shell allows, and clients that do not read."""

import asyncio
import json
import resource
import socket

import aiohttp
import anthropic
import openai
import pytest

from gateway.harness import events, eventually, gateway_inside, tokens
from gateway.scripted_worker import ScriptedWorker
from support.checkpoints import write_checkpoint
from support.processes import gateway, running, wait_until, worker
from tercet_core.settings.process import ModelSettings, QueueSettings, StaticWorkers
from tercet_gateway.http import connections
from tercet_gateway.http.common import body

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def decode():
    """It answers only when told to, so requests wait for as long as a test likes."""
    async with ScriptedWorker(max_tokens=1 << 20) as scripted:
        yield scripted


def before(decode, **settings):
    return gateway_inside(StaticWorkers(decode=[decode.address]), tenant_header="X-Tenant", **settings)


def send(front, tenant, prompt=(1, 2), **fields):
    request = {"model": "smol", "prompt": list(prompt), "max_tokens": 4, **fields}
    return asyncio.create_task(front.http.post("/v1/completions", json=request, headers={"X-Tenant": tenant}))


async def test_a_full_queue_refuses_flex_then_its_filler_and_finishes_what_it_let_in(decode):
    async with before(decode, queue=QueueSettings(requests=8)) as front:
        await front.ready()
        waiting, starts = [], []
        for count, fields in ((3, {"service_tier": "flex"}), (3, {})):
            waiting += [send(front, "greedy", **fields) for _ in range(count)]
            starts += [await decode.next_start() for _ in range(count)]
            refused = await send(front, "greedy", **fields)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert refused.json()["error"]["code"] == "overloaded"
        other = send(front, "other")
        await decode.answer()
        assert (await other).status_code == 200
        for start in starts:
            decode.send(start, tokens=[100], finish="FINISH_LENGTH")
        assert [(await it).status_code for it in waiting] == [200] * 6
        assert front.metric("tercet_gateway_backlog") == 0
        assert front.metric("tercet_tenant_requests_total", tenant="default", outcome="refused") == 2


@pytest.mark.parametrize(
    "fields",
    [{"prompt": tokens(400, 1)}, {"n": 100}, {"metadata": {"padding": "x" * 100_000}}],
    ids=["tokens", "n", "bytes"],
)
async def test_tokens_choices_and_bytes_all_count_until_the_first_token(decode, fields):
    async with before(decode, queue=QueueSettings(requests=64, tokens=512)) as front:
        await front.ready()
        first = send(front, "a", tokens(200, 0), stream=True, n=20)
        start = await decode.next_start()
        assert (await send(front, "a", **fields)).status_code == 429
        decode.send(start, tokens=[100])
        for _ in range(19):
            decode.send(await decode.next_start(), tokens=[100])
        await eventually(lambda: not front.metric("tercet_gateway_backlog"), "the first token")
        second = send(front, "a", **fields)
        await decode.next_start()
        first.cancel(), second.cancel()
        await eventually(lambda: not front.metric("tercet_gateway_backlog"), "both to leave")


async def test_the_official_clients_see_a_cap_as_a_rate_limit(decode):
    async with before(decode, tenant_caps={"default": 1}) as front:
        await front.ready()
        url, running_one = str(front.http.base_url), front.complete([1], stream=True)
        decode.send(await decode.next_start(), tokens=[100])
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
            with pytest.raises(openai.RateLimitError, match="may have 1 requests open") as refusal:
                await client.responses.create(model="smol", input="Hello")
            assert refusal.value.code == "concurrency_limit" and refusal.value.request_id
        async with anthropic.AsyncAnthropic(base_url=url, api_key="-", max_retries=0) as client:
            with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
                await client.messages.create(model="smol", messages=HELLO, max_tokens=1)
        running_one.cancel()


async def test_clients_that_never_read_write_or_finish_are_dropped_and_delay_nobody(decode, monkeypatch):
    monkeypatch.setattr(connections, "TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(body, "UPLOAD_SECONDS", 0.5)
    async with before(decode) as front:
        await front.ready()
        address, loop = ("127.0.0.1", front.http.base_url.port), asyncio.get_running_loop()
        asked = json.dumps({"model": "smol", "prompt": [1], "max_tokens": 900_000, "stream": True})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(asked)}\r\n\r\n"
        with socket.socket() as deaf, socket.socket() as mute, socket.socket() as halting:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            for connection, text in ((deaf, head + asked), (mute, "POST /v1/com"), (halting, head + "{")):
                connection.connect(address)
                connection.sendall(text.encode())
                connection.setblocking(False)
            flooded = await decode.next_start()
            async with asyncio.timeout(120):
                while not decode.cancels:
                    decode.send(flooded, tokens=[2056] * 2000)
                    other = front.complete([2])
                    await decode.answer()
                    assert (await other).status_code == 200
                assert decode.cancels == [flooded.id]
                assert (await loop.sock_recv(halting, 100)).startswith(b"HTTP/1.1 408")
                assert await loop.sock_recv(mute, 100) == b""
        assert front.metric("tercet_gateway_dropped_clients_total") == 1
        assert front.metric("tercet_gateway_active_requests") == 0


async def test_one_gateway_holds_2000_streams_though_its_shell_allows_1024_files(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    models = (ModelSettings(name="smol", source=str(write_checkpoint(tmp_path))),)
    decode = worker("decode", models)
    front = gateway([], [decode], models)
    front.printed_lines = decode.printed_lines = 10
    asked = {
        "model": "smol",
        "prompt": "The dog",
        "max_tokens": 8,
        "stream": True,
        "seed": 1,
        "ignore_eos": True,
    }

    async def stream(session):
        async with session.post(f"{front.url}/v1/completions", json=asked) as reply:
            *chunks, done = events(await reply.text())
            return "".join(chunk["choices"][0]["text"] for chunk in chunks), done

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        with running(decode, front):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                alone = await stream(session)
                decode.kill()
                wait_until(lambda: not front.metric("tercet_gateway_workers"), "the worker to be gone")
                streams = asyncio.gather(*(stream(session) for _ in range(2000)))
                await eventually(
                    lambda: front.metric("tercet_gateway_active_requests") == 2000, "all to be open"
                )
                decode.start()
                assert set(await streams) == {alone} and alone[1] == "[DONE]"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
