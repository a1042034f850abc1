"""Routing by prefix, and the warm tier. The servers' blocks have 128 tokens."""

import pytest
from tests_vllm.pool import ask, cached, fallbacks, freed, gateway_before, new_prompt
from tests_vllm.servers import KEY

from gateway.harness import http
from tercet_gateway.clients.vllm import cache_reports, messages
from tercet_proto.keys import PAGE_TOKENS

ROLES = ["prefill", "decode"]


def read_by(server):
    return server.metric("prompt_tokens_total")


def scores(reply):
    return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())[-2:]


@pytest.mark.parametrize("role", ROLES)
async def test_each_turn_goes_to_the_server_that_has_its_conversation(servers, warm_servers, role):
    prefills, decodes = zip(servers, warm_servers, strict=True)
    readers = prefills if role == "prefill" else decodes
    async with gateway_before(prefills * (role == "prefill"), decodes, tenant_header="x-tenant") as gateway:
        await gateway.connected(prefill=2 * (role == "prefill"), decode=2)

        async def turn(tenant, prompt):
            gateway.http.headers["x-tenant"] = tenant
            before = [read_by(server) for server in readers]
            reply = await ask(gateway, prompt, max_tokens=1)
            (reader,) = (it for it, count in zip(readers, before, strict=True) if read_by(it) > count)
            return reader, cached(reply)

        prompts = [new_prompt(140) for _ in range(2)]
        homes, found = zip(*[await turn("a", prompt) for prompt in prompts], strict=True)
        assert set(homes) == set(readers) and found == (0, 0)
        for number in (1, 1, 0, 0):  # Taking turns would miss.
            known = len(prompts[number]) // 128 * 128
            prompts[number] += new_prompt(300)  # Decode would compute a shorter turn itself.
            assert await turn("a", prompts[number]) == (homes[number], known)
        assert [(await turn("b", prompt))[1] for prompt in prompts] == [0, 0]
        assert not fallbacks(gateway)


@pytest.mark.parametrize("role", ROLES)
async def test_a_prompt_that_left_the_hot_tier_comes_back_for_its_tenant_alone(
    warm_servers, role, monkeypatch
):
    if role == "prefill":  # If decode reported the prompt, it would skip prefill.
        monkeypatch.setattr(cache_reports, "PATH", "/v1/absent")
    prefill, decode = warm_servers
    reader, prompt = warm_servers[ROLES.index(role)], new_prompt(400)

    def from_outside():
        return reader.metric("prompt_tokens_by_source_total", source="external_kv_transfer")

    async with gateway_before([prefill] * (role == "prefill"), [decode], tenant_header="x-tenant") as gateway:
        gateway.http.headers["x-tenant"] = "a"
        first = await ask(gateway, prompt, max_tokens=1, logprobs=3)
        for _ in range(2):
            await ask(gateway, new_prompt(750), max_tokens=1)
        before = from_outside()
        gateway.http.headers["x-tenant"] = "b"
        assert cached(await ask(gateway, prompt, max_tokens=1)) == 0
        gateway.http.headers["x-tenant"] = "a"
        again = await ask(gateway, prompt, max_tokens=1, logprobs=3)
        assert (cached(first), cached(again), from_outside() - before) == (0, 384, 384)
        assert scores(again) == pytest.approx(scores(first), abs=0.2)
        assert gateway.metric("tercet_gateway_handoffs_total") == (5 if role == "prefill" else 0)
        assert not fallbacks(gateway)
    await freed(prefill, decode)


@pytest.mark.parametrize("warm_role", ROLES)
async def test_a_server_with_a_warm_tier_pairs_with_one_without(servers, warm_servers, warm_role):
    prefill, decode = ((warm_servers if role == warm_role else servers)[i] for i, role in enumerate(ROLES))
    prompt = new_prompt(200)
    async with gateway_before([prefill], [decode]) as gateway:
        reply = await ask(gateway, prompt, max_tokens=1, logprobs=3)
        assert reply["timings"]["transferred_tokens"] == 200 and not fallbacks(gateway)
    alone = decode.complete(prompt, max_tokens=1, temperature=0, logprobs=3, cache_salt="x")
    assert scores(reply) == pytest.approx(scores(alone), abs=0.2)
    await freed(prefill, decode)


def test_the_gateway_learns_how_much_each_server_holds(decode, warm_servers):
    for server, tokens in ((decode, 45 * 128), (warm_servers[1], 2**27 // 23_040)):
        urls = (f"http://{server.address}/{path}" for path in ("v1/models", "version", "metrics"))
        pages = [http.get(url, headers={"Authorization": f"Bearer {KEY}"}) for url in urls]
        state = messages.worker_state("decode", server.address, pages[0].json(), pages[1].json())
        messages.record_load(state, pages[2].text)
        assert state.prefix_index.capacity == tokens // PAGE_TOKENS
