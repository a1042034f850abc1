"""Two real decode servers, of which one freezes and then dies under a stream."""

import asyncio
import json
import signal

import pytest
from tests_vllm.pool import gateway_before, new_prompt
from tests_vllm.servers import started, wait_ready

from gateway.harness import http
from tercet_gateway.clients.vllm import client

COUNTING = ", ".join(map(str, range(1, 21))) + ","
NUMBERS = "".join(f" {number}," for number in range(21, 36))


@pytest.fixture(scope="module")
def spare(pytestconfig, tmp_path_factory):
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs a server of its own")
    with started(pytestconfig.getoption("--vllm"), "decode", tmp_path_factory.mktemp("spare")) as server:
        yield wait_ready(server)[0]


def test_a_server_answers_only_its_pool(decode):
    asked = {"model": "smol", "prompt": new_prompt(2), "max_tokens": 1}
    assert http.post(f"http://{decode.address}/v1/completions", json=asked).status_code == 401


async def disturbed(gateway, server, fault):
    """The text of the first stream that goes to that server, and how often it moved."""
    asked = {"model": "smol", "prompt": COUNTING, "max_tokens": 60, "temperature": 0, "stream": True}
    for tenant in range(20):
        chunks, before = [], server.metric("prompt_tokens_total")
        headers = {"X-Tenant": f"{id(fault)} {tenant}"}
        async with gateway.http.stream("POST", "/v1/completions", json=asked, headers=headers) as reply:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    chunks.append(json.loads(line[6:]))
                    if len(chunks) == 3:
                        if await asyncio.to_thread(server.metric, "prompt_tokens_total") == before:
                            break
                        fault()
            else:
                return "".join(it["choices"][0]["text"] for it in chunks), chunks[-1]["timings"]["migrations"]
    raise AssertionError("no stream went to that server")


async def test_a_stream_outlives_a_hung_engine_a_freeze_and_a_death(decode, spare, monkeypatch):
    def hang():
        for process in spare.engine_processes():
            process.suspend()

    monkeypatch.setattr(client, "STALLED_POLLS", 8)
    async with gateway_before([], [decode, spare], tenant_header="X-Tenant") as gateway:
        for fault in (hang, lambda: spare.signal(signal.SIGSTOP), lambda: spare.signal(signal.SIGKILL)):
            await gateway.connected(decode=2)
            assert await disturbed(gateway, spare, fault) == (NUMBERS, 1)
            spare.signal(signal.SIGCONT)
