"""What clients get from a pool of vLLM servers that works."""

import asyncio
import json

import openai
import pytest
from tests_vllm.pool import ask, cached, fallbacks, freed, gateway_before, new_prompt, text

from gateway.harness import QUESTION, eventually
from tercet_core.settings.reports import LOAD_PATH


async def test_the_official_client_gets_a_chat_answer_through_a_handoff(gateway):
    system = {"role": "system", "content": "You are a helpful assistant who answers in a full sentence. " * 5}
    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(
        base_url=f"{gateway.http.base_url}/v1", api_key="-", http_client=transport
    ) as client:
        stream = await client.chat.completions.create(
            model="smol", messages=[system, *QUESTION], temperature=0, stream=True
        )
        choices = [chunk.choices[0] async for chunk in stream if chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == "The capital of France is Paris."
    assert choices[-1].finish_reason == "stop"
    assert gateway.metric("tercet_gateway_handoffs_total") == 1 and not fallbacks(gateway)


@pytest.mark.parametrize("length", [128, 129])
async def test_a_handoff_moves_the_prompts_kv_and_gives_one_servers_scores(gateway, prefill, decode, length):
    def pulled():
        return decode.metric("prompt_tokens_by_source_total", source="external_kv_transfer")

    prompt, before = new_prompt(length), pulled()
    reply = await ask(gateway, prompt, max_tokens=1, logprobs=3)
    assert (cached(reply), reply["timings"]["transferred_tokens"]) == (0, length)
    assert pulled() - before in (length - 1, length)
    alone = await asyncio.to_thread(
        prefill.complete, prompt, max_tokens=1, temperature=0, logprobs=3, cache_salt="x"
    )
    ours, theirs = (
        sorted(r["choices"][0]["logprobs"]["top_logprobs"][0].values())[-2:] for r in (reply, alone)
    )
    assert ours == pytest.approx(theirs, abs=0.2)
    await freed(prefill, decode)


@pytest.mark.parametrize("roles", ["both", "decode alone"])
async def test_only_the_same_tenant_finds_a_prompt_cached(prefill, decode, roles):
    prompt, found = new_prompt(140), []
    async with gateway_before([prefill] * (roles == "both"), [decode], tenant_header="x-tenant") as gateway:
        for tenant in ("a", "a", "b"):
            gateway.http.headers["x-tenant"] = tenant
            reply = await ask(gateway, prompt, max_tokens=1)
            found.append(cached(reply))
            # A hit skips prefill once decode's report has arrived.
            handed_off = {0} if roles != "both" else {0, 12} if found[-1] else {140}
            assert reply["timings"]["transferred_tokens"] in handed_off
        assert found == [0, 128, 0] and not fallbacks(gateway)


async def test_a_client_steers_neither_the_handoff_nor_prefills_limit(watched, to_prefill, to_decode):
    watched.http.headers["x-request-id"] = "the-same"
    fields = {
        "max_tokens": None,
        "max_completion_tokens": 3,
        "kv_transfer_params": {"remote_request_id": "mine"},
    }
    replies = await asyncio.gather(*(ask(watched, new_prompt(length), **fields) for length in (80, 80, 4)))
    for reply in replies:
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")
    assert [body["max_tokens"] for body in to_prefill.bodies] == [1, 1]
    assert "mine" not in json.dumps(to_prefill.bodies + to_decode.bodies)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.5, "seed": 7},
        {"temperature": 1.5, "seed": 8, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
        {"temperature": 0, "repetition_penalty": 1.8},
        {"temperature": 0, "presence_penalty": -2, "frequency_penalty": -2},
        {"temperature": 0, "logit_bias": {"5000": 100}},
    ],
    ids=lambda fields: "+".join(fields),
)
async def test_sampling_gives_what_vllm_itself_gives(gateway, decode, fields):
    prompt, fields = "one two one two one", {"max_tokens": 6, "ignore_eos": True, **fields}
    ours = text(await ask(gateway, prompt, **fields))
    assert ours == text(await asyncio.to_thread(decode.complete, prompt, **fields))
    assert ours != text(await ask(gateway, prompt, max_tokens=6))


async def test_choices_differ_and_a_top_p_of_zero_is_greedy(gateway):
    reply = await ask(gateway, "Once", temperature=2, seed=-1, n=3)
    assert len({choice["text"] for choice in reply["choices"]}) == 3
    greedy = text(await ask(gateway, "Once"))  # Three tokens tie for the first place.
    for fields in ({"top_p": 0}, {"top_k": 1}):
        assert text(await ask(gateway, "Once", temperature=2, **fields)) == greedy


async def test_logprobs_are_the_models_own_whatever_is_sampled(gateway):
    plain, biased = [
        (await ask(gateway, "Once upon a", max_tokens=1, logprobs=2, **fields))["choices"][0]["logprobs"]
        for fields in ({}, {"logit_bias": {"5000": 100}, "temperature": 0.5})
    ]
    assert " time" in plain["top_logprobs"][0] and biased["token_logprobs"][0] < -5
    assert plain["top_logprobs"][0].items() <= biased["top_logprobs"][0].items()


async def test_the_end_token_stops_an_answer_unless_it_is_ignored(gateway):
    for ignore, expected in ((False, (1, "stop")), (True, (4, "length"))):
        reply = await ask(gateway, "Hi", logit_bias={"2": 100}, ignore_eos=ignore)
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == expected


async def test_what_vllm_cannot_honour_gets_400(gateway):
    for fields, code in (
        ({"temperature": 0.001}, "unsupported_parameter"),
        ({"temperature": 0.001, "stream": True}, "unsupported_parameter"),
    ):
        reply = await gateway.complete(new_prompt(), **fields)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, code)


async def test_the_load_report_sees_work_from_other_gateways(gateway, prefill, decode):
    def seen():
        load = json.loads(gateway.metrics.pages[LOAD_PATH]())["workers"]
        return load["decode_running"] > 0 and load["decode_fullness"] > 0

    async with gateway_before([], [decode]) as other:
        request = other.complete("Hi", max_tokens=1000, ignore_eos=True)
        await eventually(seen, "the load to be reported")
        request.cancel()
        await freed(decode)
