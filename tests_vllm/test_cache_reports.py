"""What real servers report of their caches, and how gateways route by it. Blocks have 128 tokens."""

import asyncio
from contextlib import asynccontextmanager

import psutil
import pytest
from tests_vllm.pool import ask, cached, fallbacks, gateway_before, new_prompt, until
from tests_vllm.servers import KEY, POOL, started, wait_ready
from tests_vllm.test_families import SIZES

from gateway.harness import eventually, http
from support.checkpoints import write_checkpoint
from tercet_core.settings.process import ModelSettings
from tercet_gateway.clients.vllm import cache_reports
from tercet_gateway.routing.query import RoutingQuery
from tercet_gateway.types.request import EngineRequest, SamplingParams


@pytest.fixture
def states(monkeypatch):
    """The newest gateway's state of each server, by its address."""
    found, record = {}, cache_reports.record_report

    def recording(state, report):
        found[state.address] = state
        record(state, report)

    monkeypatch.setattr(cache_reports, "record_report", recording)
    return found


async def reported(states, server, prompt, tokens, tenant="default"):
    """Waits until the gateway knows the server to hold exactly that many of the prompt's tokens."""

    def agrees():
        model, served = next(iter(state.models.items()))
        request = EngineRequest(model, served.model_revision, tenant, prompt, SamplingParams(0))
        return 32 * RoutingQuery(request).reported_pages(state) == tokens

    state = await eventually(lambda: states.get(server.address), "the first report")
    await eventually(agrees, f"a report of {tokens} tokens", 15)


async def test_a_new_gateway_knows_what_was_handed_off_and_skips_prefill(prefill, decode, states):
    prompt = new_prompt(300)
    async with gateway_before([prefill], [decode], tenant_header="x-tenant") as gateway:
        gateway.http.headers["x-tenant"] = "a"
        assert (await ask(gateway, prompt, max_tokens=1))["timings"]["transferred_tokens"] == 300
    states.clear()
    async with gateway_before([prefill], [decode], tenant_header="x-tenant") as gateway:
        for server in (prefill, decode):
            await reported(states, server, prompt, 256, "a")
            await reported(states, server, prompt, 0, "b")
            assert states[server.address].capabilities.reports_cache
        for tenant, found, handoffs in (("a", 256, 0), ("b", 0, 1)):
            gateway.http.headers["x-tenant"] = tenant
            assert cached(await ask(gateway, prompt + new_prompt(20), max_tokens=1)) == found
            assert gateway.metric("tercet_gateway_handoffs_total") == handoffs
        assert not fallbacks(gateway)


async def test_a_prompt_is_reported_until_it_has_left_both_tiers(warm_servers, states):
    """The hot tier holds 11 blocks, and the warm one 45."""
    server, prompt = warm_servers[1], new_prompt(400)
    async with gateway_before([], [server]) as gateway:
        await ask(gateway, prompt, max_tokens=2)
        for fillers, tokens in ((2, 384), (7, 0)):
            for _ in range(fillers):
                await ask(gateway, last := new_prompt(900), max_tokens=2)
            await reported(states, server, last, 896)
            await reported(states, server, prompt, tokens)


def test_events_leave_a_server_only_for_the_holder_of_its_key(decode):
    url = f"http://{decode.address}{cache_reports.PATH}"
    assert http.get(url).status_code == 401
    with http.stream("GET", url, headers={"Authorization": f"Bearer {KEY}"}) as reply:
        assert '"added"' in next(reply.iter_lines())
    if decode.popen:
        sockets = [it for process in decode.engine_processes() for it in process.net_connections("all")]
        assert any(str(it.laddr).endswith("events-inproc") for it in sockets)
        assert not [it for it in sockets if it.status == psutil.CONN_LISTEN and it.laddr.port == 5557]


@asynccontextmanager
async def tiny_server(pytestconfig, tmp_path, decode=None, **config):
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs a server of its own")
    source = str(write_checkpoint(tmp_path / "model", vocab_size=20_000, **SIZES | config))
    spec = {
        "models": [{"name": "smol", "source": source, "maxContext": 1024}],
        "prefill": {"replicas": 0},
        "decode": POOL["spec"]["decode"] | (decode or {}),
    }
    with started(pytestconfig.getoption("--vllm"), "decode", tmp_path, **spec) as server:
        await asyncio.to_thread(wait_ready, server)
        async with gateway_before(
            [], [server], models=[ModelSettings(name="smol", source=source)]
        ) as gateway:
            yield server, gateway


async def test_each_turn_goes_to_the_data_parallel_engine_that_has_it(pytestconfig, tmp_path, states):
    two = {"devices": 2, "parallelism": {"tensor": 1, "data": 2}}
    async with tiny_server(pytestconfig, tmp_path, two) as (server, gateway):
        prompts = [new_prompt(300) for _ in range(8)]
        await asyncio.gather(*(ask(gateway, prompt, max_tokens=8) for prompt in prompts))
        for prompt in prompts:
            await reported(states, server, prompt, 256)
        state = states[server.address]
        assert state.capabilities.reports_cache and all(len(it.prefix_index) for it in state.engines)
        for prompt in prompts:
            await eventually(lambda: not any(it.sequences for it in state.engines), "a poll")
            assert cached(await ask(gateway, prompt + new_prompt(20), max_tokens=1)) == 256


async def test_a_hybrid_model_is_reported_and_a_gateway_holds_up_no_exit(pytestconfig, tmp_path, states):
    window = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
    async with tiny_server(pytestconfig, tmp_path, **window) as (server, gateway):
        await ask(gateway, prompt := new_prompt(700), max_tokens=1)
        await reported(states, server, prompt, 640)
        capabilities = states[server.address].capabilities
        assert capabilities.reports_cache and not capabilities.hits_reported_pages
        url, headers = f"http://{server.address}{cache_reports.PATH}", {"Authorization": f"Bearer {KEY}"}
        with http.stream("GET", url, headers=headers):
            server.popen.terminate()
            await until(lambda: server.popen.poll() is not None)
