"""A prompt's scores are whole and right, or the request fails, whatever its workers do."""

import asyncio
import random

import pytest

from gateway.harness import eventually, gateway_inside, tokens
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.text.output.echo import PromptEcho

PROMPT = [10, 11, 12, 13]
SCORED = {"echo": True, "logprobs": 0, "max_tokens": 2}


def scores(*values):
    return [{"logprob": value} for value in values]


def scorer():
    worker = ScriptedWorker()
    worker.info.models[0].prompt_logprobs = True
    return worker


async def test_a_worker_that_cannot_score_a_prompt_is_never_asked_to():
    async with ScriptedWorker() as old, gateway_inside(StaticWorkers(decode=[old.address])) as gateway:
        await gateway.connected(decode=1)
        error = (await gateway.complete(PROMPT, **SCORED)).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", "echo") and old.starts.empty()


async def test_scores_survive_lost_workers_and_must_be_complete():
    async with scorer() as worker, gateway_inside(StaticWorkers(decode=[worker.address])) as gateway:
        await gateway.connected(decode=1)
        lost, reply = {"code": "CODE_UNAVAILABLE"}, gateway.complete(PROMPT, **SCORED)
        worker.send(await worker.next_start(), prompt_logprobs=scores(-9, -9), failure=lost)
        worker.send(start := await worker.next_start(), prompt_logprobs=scores(-1, -2))
        worker.send(start, prompt_logprobs=scores(-3), tokens=[100], logprobs=scores(-4), failure=lost)
        resumed = await worker.next_start()
        worker.send(resumed, tokens=[101], logprobs=scores(-5), finish="FINISH_LENGTH")
        assert start.prompt_logprobs and not resumed.prompt_logprobs
        assert (await reply).json()["choices"][0]["logprobs"]["token_logprobs"] == [None, -1, -2, -3, -4, -5]

        reply = gateway.complete(PROMPT, **SCORED)
        worker.send(await worker.next_start(), prompt_logprobs=scores(-1), tokens=[100], logprobs=scores(-4))
        assert (await reply).status_code == 502


async def test_tenants_take_turns_by_the_tokens_that_they_have_scored_and_other_work_passes():
    async with (
        scorer() as worker,
        gateway_inside(StaticWorkers(decode=[worker.address]), tenant_header="x-team") as gateway,
    ):
        await gateway.connected(decode=1)

        def finish(start):
            due = scores(-1) * (len(start.prompt) - 1)
            worker.send(start, prompt_logprobs=due, tokens=[100], logprobs=scores(-1), finish="FINISH_LENGTH")

        replies = []
        for team, length, count, queued in (("a", 500, 9, 4), ("b", 260, 4, 8)):
            body = {"model": "smol", "prompt": [tokens(length, it) for it in range(count)], **SCORED}
            replies.append(
                asyncio.create_task(gateway.http.post("/v1/completions", json=body, headers={"x-team": team}))
            )
            await eventually(
                lambda n=queued: gateway.metric("tercet_gateway_queued_requests") == n, "a queue"
            )
        running = [await worker.next_start() for _ in range(5)]
        gateway.http.headers["x-team"] = "a"
        replies.append(gateway.complete(tokens(500, 0)))
        assert not (await worker.answer()).prompt_logprobs

        for start in running:
            finish(start)
        order = ""
        for _ in range(8):
            finish(start := await worker.next_start())
            order += start.tenant
        assert order == "abbabbaa"
        assert {reply.status_code for reply in await asyncio.gather(*replies)} == {200}


async def test_the_last_token_of_a_full_context_never_gets_the_score_of_another():
    async with scorer() as worker, gateway_inside(StaticWorkers(decode=[worker.address])) as gateway:
        await gateway.connected(decode=1)
        reply = gateway.complete([5] * 512, **SCORED | {"max_tokens": 0})
        start = await worker.next_start()
        worker.send(start, prompt_logprobs=scores(-1) * 510, tokens=[6], logprobs=scores(-1))
        assert (await reply).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_token_of_an_echo_is_found_at_its_offset(model_text, as_ids):
    tokenizer, chance = model_text.tokenizer, random.Random(0)
    for _ in range(50):
        text = "the" + "".join(chance.choices(["the", " a", " ", "\n", "é", "🦜", "in"], k=12))
        tokens = tokenizer.encode_prompt(text)
        echo = PromptEcho.of(tokenizer, tokens if as_ids else text, tokens, with_offsets=True)
        assert list(echo.offsets) == sorted(echo.offsets) and echo.offsets[0] == 0
        for token, offset in list(zip(tokens, echo.offsets, strict=True))[2:]:
            piece = tokenizer.piece(token)
            assert (
                echo.text.startswith(piece.decode(), offset) if piece.isascii() else offset < len(echo.text)
            )
