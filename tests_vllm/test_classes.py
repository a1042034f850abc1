"""Flex work beside interactive requests."""

import asyncio

import pytest
from tests_vllm.pool import ask, fallbacks, freed, gateway_before, new_prompt, until
from tests_vllm.servers import BATCH

BACKLOG = 10 * BATCH
SENT = 8
"""So many are sent to a decode server ahead of their turn. The rest wait in the gateway."""


@pytest.mark.parametrize("roles", ["both", "decode alone"])
async def test_an_interactive_request_overtakes_a_flex_backlog(prefill, decode, roles):
    async with gateway_before([prefill] * (roles == "both"), [decode]) as gateway:
        backlog = [
            asyncio.create_task(ask(gateway, new_prompt(), max_tokens=24, service_tier="flex"))
            for _ in range(BACKLOG)
        ]
        # They wait at whichever server is the slower, which depends on the CPU.
        await until(
            lambda: sum(it.metric("num_requests_waiting") for it in (prefill, decode)) >= SENT - 2 * BATCH
        )
        assert gateway.metric("tercet_gateway_queued_flex_requests")
        before = sum(task.done() for task in backlog)
        await ask(gateway, new_prompt(), max_tokens=1)
        ahead = sum(task.done() for task in backlog) - before
        replies = await asyncio.gather(*backlog)
        # Those that run are not stopped for it. In order of arrival, at least 7 would end first.
        assert ahead <= 2 * BATCH
        assert {(it["service_tier"], it["usage"]["completion_tokens"]) for it in replies} == {("flex", 24)}
        assert not fallbacks(gateway)
    await freed(prefill, decode)
