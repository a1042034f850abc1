"""`echo` with `logprobs` on vLLM."""

import asyncio

import pytest
from tests_vllm.pool import ask, fallbacks, freed, new_prompt
from tests_vllm.servers import CONTEXT

from gateway.harness import events


async def test_a_cached_prompt_is_scored_in_full_and_without_a_handoff(gateway, prefill, decode):
    prompt = new_prompt(600)
    await ask(gateway, prompt, max_tokens=1)
    reply = await ask(gateway, prompt, max_tokens=0, echo=True, logprobs=20)
    alone = await asyncio.to_thread(prefill.complete, prompt, max_tokens=0, echo=True, logprobs=20)
    ours, theirs = (it["choices"][0]["logprobs"] for it in (reply, alone))
    assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)
    assert ours["top_logprobs"][0] is None and {len(it) for it in ours["top_logprobs"][1:]} <= {20, 21}
    assert reply["timings"]["transferred_tokens"] == 0 and not fallbacks(gateway)
    await freed(prefill, decode)


async def test_a_prompt_that_fills_the_context_has_a_score_for_its_last_token(gateway, prefill):
    prompt = new_prompt(CONTEXT - 1)
    alone = await asyncio.to_thread(
        prefill.complete, prompt, max_tokens=1, logprobs=5, return_tokens_as_token_ids=True
    )
    name, expected = min(alone["choices"][0]["logprobs"]["top_logprobs"][0].items(), key=lambda it: it[1])
    full = [*prompt, int(name.removeprefix("token_id:"))]
    reply = await ask(gateway, full, max_tokens=0, echo=True, logprobs=1)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert len(scores) == reply["usage"]["total_tokens"] == CONTEXT
    assert scores[-1] == pytest.approx(expected, abs=0.15)


async def test_every_choice_of_a_stream_has_its_prompts_scores_and_then_its_own(gateway):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 3, "n": 2, "ignore_eos": True, "stream": True}
    *chunks, done = events((await gateway.complete([new_prompt(1), new_prompt(80)], **fields)).text)
    scores = {index: [] for index in range(4)}
    for choice in (chunk["choices"][0] for chunk in chunks):
        scores[choice["index"]] += (choice["logprobs"] or {}).get("token_logprobs", ())
    assert done == "[DONE]" and list(map(len, scores.values())) == [4, 4, 83, 83]
    assert scores[2][:80] == scores[3][:80] and all(it[0] is None not in it[1:] for it in scores.values())
