"""Clients that leave, and servers that fail or do not match. The last test ends the prefill server."""

import asyncio
import signal

import pytest
from tests_vllm.pool import ask, fallbacks, freed, gateway_before, new_prompt, text, until

from gateway.harness import eventually
from support.processes import free_port
from tercet_core.engines.vllm.identity import VllmIdentity

LONG = {"max_tokens": 500, "ignore_eos": True}
COUNTING = ", ".join(map(str, range(1, 21))) + ","
"""It has more tokens than decode would read itself."""
GOES_ON = " 21,"


async def test_a_client_that_leaves_during_prefill_frees_it(watched, to_decode, prefill, decode):
    request = watched.complete(new_prompt(500), **LONG)
    await eventually(lambda: watched.metric("tercet_gateway_active_requests"), "the request")
    await asyncio.sleep(0.1)
    request.cancel()
    await ask(watched, new_prompt(), max_tokens=1)  # It follows the other through prefill.
    await freed(prefill, decode)
    assert len(to_decode.bodies) == 1


async def test_a_client_that_leaves_between_the_two_steps_frees_both(watched, to_decode, prefill, decode):
    to_decode.open.clear()
    request = watched.complete(new_prompt(), **LONG)
    await eventually(lambda: to_decode.bodies, "the second step")
    await until(lambda: not prefill.is_idle())
    request.cancel()
    await eventually(lambda: not watched.metric("tercet_gateway_active_requests"), "the client to be missed")
    to_decode.open.set()
    await freed(prefill, decode)


async def test_a_client_that_leaves_in_mid_answer_frees_decode(gateway, prefill, decode):
    before = decode.metric("generation_tokens_total")
    request = gateway.complete(new_prompt(), **LONG)
    await eventually(lambda: gateway.metric("tercet_gateway_tokens_total", kind="output"), "a token")
    request.cancel()
    await freed(prefill, decode)
    assert decode.metric("generation_tokens_total") - before < 100


@pytest.mark.parametrize("wrong", [{"top_p": 7}, {"logprobs": 99}], ids=["in its reply", "in its stream"])
async def test_a_refusal_by_decode_is_a_400_and_frees_prefill(watched, to_decode, prefill, decode, wrong):
    to_decode.on_request = lambda body: body | wrong
    reply = await watched.complete(new_prompt())
    assert reply.status_code == 400 and next(iter(wrong)) in reply.text
    await freed(prefill, decode)


async def test_decode_reads_the_prompt_when_prefill_refuses(watched, to_prefill):
    to_prefill.on_request = lambda body: body | {"model": "another"}
    reply = await ask(watched, COUNTING)
    assert (text(reply), reply["timings"]["transferred_tokens"]) == (GOES_ON, 0)
    assert fallbacks(watched) == {"refused": 1}


async def test_a_broken_stream_goes_on_where_it_was(watched, to_decode):
    to_decode.cut_after = 6
    reply = await ask(watched, COUNTING, max_tokens=8)
    assert (text(reply), reply["timings"]["migrations"]) == (" 21, 22,", 1)
    assert [body["max_tokens"] for body in to_decode.bodies] == [8, 5]


@pytest.mark.parametrize("other", ["revision", "pairing", "version"])
async def test_servers_that_differ_are_never_paired(to_prefill, decode, other):
    def disguise(path, reply):
        if path == "/v1/models" and "data" in reply and other != "version":
            card = reply["data"][-1]
            card["id"] = VllmIdentity.from_name(card["id"]).model_copy(update={other: "other"}).to_name()
        return {"version": "0.1"} if path == "/version" and other == "version" else reply

    to_prefill.on_reply = disguise
    async with gateway_before([to_prefill], [decode]) as gateway:
        assert text(await ask(gateway, COUNTING)) == GOES_ON
        assert fallbacks(gateway) == {"unpaired": 1} and not to_prefill.bodies


async def test_decode_reads_the_prompt_when_it_cannot_load_the_kv(watched, to_prefill, decode):
    def misdirect(path, reply):
        if path == "/v1/completions":
            reply["kv_transfer_params"] |= {"remote_engine_id": "gone", "remote_port": free_port()}
        return reply

    to_prefill.on_reply = misdirect
    reply = await ask(watched, f"{new_prompt(2)} {COUNTING}")
    assert (text(reply), reply["timings"]["transferred_tokens"]) == (GOES_ON, 0)
    assert fallbacks(watched) == {"transfer": 1}
    await freed(decode)


async def test_a_frequency_penalty_counts_the_tokens_from_before_a_migration(watched, to_decode):
    prompt, fields = "ha " * 12 + "ha", {"max_tokens": 16, "frequency_penalty": 1.5}
    whole = await ask(watched, prompt, **fields)
    assert text(whole) != text(await ask(watched, prompt, max_tokens=16))
    to_decode.cut_after = 4
    resumed = await ask(watched, prompt, **fields)
    assert (text(resumed), resumed["timings"]["migrations"]) == (text(whole), 1)


async def test_decode_goes_on_alone_when_prefill_freezes_and_when_it_dies(gateway, prefill):
    if prefill.popen is None:
        pytest.skip("the servers are not this run's own")
    prefill.signal(signal.SIGSTOP)
    assert text(await ask(gateway, COUNTING)) == GOES_ON
    assert fallbacks(gateway) == {"silent": 1}

    prefill.signal(signal.SIGCONT)
    await gateway.connected(prefill=1)
    prefill.signal(signal.SIGKILL)
    for _ in range(2):  # Before the gateway knows, and after.
        assert text(await ask(gateway, COUNTING)) == GOES_ON
        await gateway.connected(prefill=0)
    assert fallbacks(gateway) == {"silent": 1, "unavailable": 2}
