"""The SSE writer keeps events in order, whether they are queued or written directly."""

import asyncio
import random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tercet_gateway.http.common import sse


async def read_stream(write, warnings=()):
    async def handler(request):
        with sse.SseWriter(request, warnings) as stream:
            await write(stream)
            return await stream.close()

    app = web.Application()
    app[sse.WRITE_BATCH] = sse.WriteBatch()
    app.router.add_get("/", handler)
    async with TestClient(TestServer(app)) as client:
        reply = await client.get("/")
        return await reply.text(), reply.headers


@pytest.mark.parametrize("seed", range(5))
async def test_events_arrive_in_order_by_any_mix_of_paths(seed):
    rng, events, direct = random.Random(seed), [f"data: {number}\n\n" for number in range(300)], []

    async def write(stream):
        assert not stream.try_send_now("before the headers")
        for event in events:
            if rng.random() < 0.7 and stream.try_send_now(event):
                direct.append(event)
            else:
                stream.send(event)
            if rng.random() < 0.3:
                await stream.flush()
            if rng.random() < 0.2:
                stream.flush_soon()
            if rng.random() < 0.3:
                await asyncio.sleep(0)

    text, _ = await read_stream(write)
    assert text == "".join(events)
    assert direct


@pytest.mark.parametrize("sends_empty", [False, True])
async def test_a_stream_that_flushes_no_events_is_kept_alive_and_has_its_warnings(monkeypatch, sends_empty):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.01)
    warnings = []

    async def write(stream):
        warnings.append("x is ignored")
        for _ in range(20):
            if sends_empty:
                stream.send("")
            await stream.flush()
            await asyncio.sleep(0.005)

    text, headers = await read_stream(write, warnings)
    assert text.startswith(": waiting\n\n")
    assert headers["X-Tercet-Warning"] == "x is ignored"
