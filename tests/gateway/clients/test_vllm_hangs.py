"""A vLLM server whose engine has stopped, while its HTTP server goes on."""

import asyncio

import pytest
from aiohttp import web

from gateway.clients.test_vllm import Double, answer, listening
from gateway.harness import eventually, gateway_inside
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.clients.vllm import client


class Hung(Double):
    def __init__(self, begins):
        super().__init__(None)
        self.begins = begins
        self.streams = self.probes = 0

    async def handle(self, request):
        if request.method != "POST":
            return await super().handle(request)
        if (await request.json()).get("stream"):
            self.streams += 1
            await (stream := web.StreamResponse()).prepare(request)
            if self.begins:
                await stream.write(b'data: {"choices":[{"token_ids":[300]}]}\n\n')
        else:
            self.probes += 1
        return await asyncio.Event().wait()


@pytest.mark.parametrize("begins", [False, True])
@pytest.mark.parametrize("health", ["well", "dead"])
async def test_its_streams_move_and_it_gets_no_more(monkeypatch, begins, health):
    for name, value in {
        "POLL_SECONDS": 0.05,
        "STALLED_POLLS": 5,
        "FIRST_TOKEN_POLLS": 10,
        "SILENT_POLLS": 20,
    }.items():
        monkeypatch.setattr(client, name, value)
    hung, spare = Hung(begins), Double(answer)
    spare.state = "dead"
    async with (
        listening(hung, spare),
        gateway_inside(StaticWorkers(decode=[hung.address, spare.address]), engine="vllm") as front,
    ):
        await front.connected(decode=1)
        reply = front.complete([1, 2], max_tokens=9)
        await eventually(lambda: hung.streams, "the request to reach it")
        hung.state, spare.state = health, "well"
        assert (await reply).json()["timings"]["migrations"] == 1
        if health == "well":
            await eventually(lambda: hung.probes, "it to be tried with one token")
        assert [(await front.complete([number])).status_code for number in range(1, 5)] == [200] * 4
        assert hung.streams == 1
