"""Faults of vLLM servers, from doubles. What real servers do is in tests_vllm."""

import asyncio
import json
from contextlib import asynccontextmanager
from unittest.mock import Mock

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from gateway.harness import eventually, gateway_inside, tokens
from support.processes import SMOL, free_port
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.clients.registry import WorkerEndpoint, WorkerRegistry
from tercet_gateway.clients.transports import WorkerTransports
from tercet_gateway.clients.vllm import client, handoff, messages
from tercet_gateway.routing.query import Route
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.types.request import EngineRequest, ModelRevision, SamplingParams

IDENTITY = VllmIdentity(name=SMOL.name, source=SMOL.source)
OFFER = {"kv_transfer_params": {"remote_block_ids": [[1]]}, "usage": {"prompt_tokens": 70}}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(client, "POLL_SECONDS", 0.05)


def stream(*choices):
    return web.Response(text="".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices))


async def answer(server, body):
    return stream({"token_ids": [300] * body["max_tokens"], "finish_reason": "length"})


async def offer(server, body):
    return web.json_response(OFFER)


async def hang(server, body):
    await asyncio.Event().wait()


class Double:
    def __init__(self, complete, identity=IDENTITY, version="1"):
        self.port, self.bodies, self.state = free_port(), [], "well"
        self.address = f"127.0.0.1:{self.port}"
        self._complete = complete
        self.cards = [{"id": "smol"}, {"id": identity.to_name(), "max_model_len": 512}]
        self._pages = {"/v1/models": {"data": self.cards}, "/version": {"version": version}}

    async def handle(self, request):
        if self.state == "frozen":
            await hang(self, None)
        if self.state == "dead":
            return web.Response(status=503)
        if self.state == "draining" and request.path == "/health":
            return web.Response(text="draining")
        if request.method == "GET":
            return web.json_response(self._pages.get(request.path))
        self.bodies.append(await request.json())
        return await self._complete(self, self.bodies[-1])


@asynccontextmanager
async def listening(*doubles):
    runners = []
    for double in doubles:
        server = web.Server(double.handle, handler_cancellation=True)
        runners.append(runner := web.ServerRunner(server, shutdown_timeout=0.1))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", double.port).start()
    try:
        yield
    finally:
        for runner in runners:
            await runner.cleanup()


@asynccontextmanager
async def pool(prefill, decode):
    workers = StaticWorkers(prefill=[p.address for p in prefill], decode=[d.address for d in decode])
    async with listening(*prefill, *decode), gateway_inside(workers, engine="vllm") as gateway:
        await gateway.ready()
        yield gateway


async def test_any_useless_reply_from_prefill_is_a_counted_fallback(monkeypatch):
    replies = [[], {}, {"kv_transfer_params": None}, OFFER | {"usage": 3}]

    async def useless(server, body):
        return web.json_response(replies.pop()) if replies else await hang(server, body)

    async with pool([Double(useless)], [decode := Double(answer)]) as gateway:
        for salt in range(5):
            if not replies:
                monkeypatch.setattr(handoff, "PREFILL_SECONDS", 0.05)
            assert (await gateway.complete(tokens(70, salt))).json()["usage"]["completion_tokens"] == 4
        counted = [gateway.metric("tercet_gateway_fallbacks_total", cause=c) for c in ("refused", "silent")]
        assert counted == [4, 1] and not any("kv_transfer_params" in body for body in decode.bodies)


@pytest.mark.parametrize("expected", [True, False])
async def test_no_listed_prefill_is_a_fallback_only_if_the_pool_should_have_one(expected):
    decode = Double(answer)
    workers = StaticWorkers(decode=[decode.address])
    async with listening(decode), gateway_inside(workers, engine="vllm", expects_prefill=expected) as gateway:
        await gateway.ready()
        assert (await gateway.complete(tokens(70, 0))).status_code == 200
        assert gateway.metric("tercet_gateway_fallbacks_total", cause="unavailable") == expected


async def test_decode_does_not_wait_for_the_kv_of_a_prefill_that_died():
    async def wait_for_kv(server, body):
        if "kv_transfer_params" in body:
            prefill.state = "dead"
            await hang(server, body)
        return await answer(server, body)

    async with pool([prefill := Double(offer)], [Double(wait_for_kv)]) as gateway:
        assert (await gateway.complete(tokens(70, 0))).json()["timings"]["transferred_tokens"] == 0
        assert gateway.metric("tercet_gateway_fallbacks_total", cause="unavailable") == 1


async def test_a_cancelled_handoff_stays_open_until_decode_has_taken_it_in():
    """Only then does decode know of prefill's blocks, and free them when the request is dropped."""
    may_answer, dropped = asyncio.Event(), []

    class Slow(Double):
        async def handle(self, request):
            if request.method == "GET":
                return await super().handle(request)
            self.bodies.append(await request.json())
            try:
                await may_answer.wait()
                await web.StreamResponse().prepare(request)
                await hang(self, None)
            finally:
                dropped.append(may_answer.is_set())

    async with pool([Double(offer)], [decode := Slow(None)]) as gateway:
        reply = gateway.complete(tokens(70, 0))
        await eventually(lambda: decode.bodies, "the decode request")
        reply.cancel()
        await eventually(lambda: not gateway.metric("tercet_gateway_active_requests"), "the request to end")
        await asyncio.sleep(0.1)
        may_answer.set()
        assert await eventually(lambda: dropped, "the stream to be closed") == [True]


async def test_a_refusal_within_the_stream_frees_prefills_blocks():
    async def refuse(server, body):
        return web.Response(text='data: {"error": {"message": "no", "code": 400}}\n\n')

    async with pool([Double(offer)], [decode := Double(refuse)]) as gateway:
        assert (await gateway.complete(tokens(70, 0))).status_code == 400
        release = decode.bodies[1]
        assert release["model"] == "tercet:release"
        assert release["kv_transfer_params"] == OFFER["kv_transfer_params"]


@pytest.mark.parametrize("fate", ["dead", "frozen"])
async def test_a_sequence_outlives_its_decode_server_with_a_new_handoff(fate):
    async def fail_once(server, body):
        if len(prefill.bodies) > 1:
            return await answer(server, body)
        server.state = fate
        return stream({"token_ids": [7]}) if fate == "dead" else await hang(server, body)

    async with pool([prefill := Double(offer)], [Double(fail_once), Double(fail_once)]) as gateway:
        reply = (await gateway.complete(tokens(70, 0))).json()
        assert (reply["usage"]["completion_tokens"], reply["timings"]["migrations"]) == (4, 1)
        assert prefill.bodies[1]["prompt"] == tokens(70, 0) + [7] * (fate == "dead")
        await gateway.connected(decode=1)


@pytest.mark.parametrize("choice", [{}, {"token_ids": [], "finish_reason": "abort"}, {"token_ids": []}])
async def test_a_stream_that_does_not_finish_is_never_a_success(choice):
    async def unfinished(server, body):
        return stream(choice)

    async with pool([], [Double(unfinished)]) as gateway:
        assert (await gateway.complete("Hi")).json()["error"]["code"] == "worker_failed"


async def test_a_clients_handoff_parameters_are_dropped_and_its_tenant_salts_both_steps():
    async with pool([prefill := Double(offer)], [decode := Double(answer)]) as gateway:
        gateway.complete(tokens(70, 0), kv_transfer_params={"remote_request_id": "mine"})
        await eventually(lambda: gateway.metric("tercet_gateway_handoffs_total"), "the handoff")
        assert "mine" not in json.dumps(prefill.bodies + decode.bodies)
        assert prefill.bodies[0]["cache_salt"] == decode.bodies[0]["cache_salt"]


@pytest.mark.parametrize("any_version", [False, True])
async def test_two_versions_pair_only_if_the_manifest_opts_out(any_version):
    identity = IDENTITY.model_copy(update={"any_version": any_version})
    async with pool([prefill := Double(offer, identity, "2")], [Double(answer, identity)]) as gateway:
        assert (await gateway.complete(tokens(70, 0))).status_code == 200
        assert len(prefill.bodies) == any_version
        assert gateway.metric("tercet_gateway_fallbacks_total", cause="unpaired") == (not any_version)


async def test_a_server_that_is_listed_again_before_its_streams_end_takes_requests():
    async with listening(decode := Double(hang)):
        registry, endpoints = (
            WorkerRegistry(lambda: None, GatewayMetrics(), WorkerTransports(PoolCredentials())),
            {WorkerEndpoint("decode", decode.address, "vllm")},
        )
        registry.update(endpoints)
        (state,) = await eventually(lambda: registry.available, "the server")
        request = EngineRequest(SMOL.name, ModelRevision(SMOL.source, None), "", [1], SamplingParams(0))
        registry.client(state).start(request, [], Route(state), Mock())
        registry.update(set())
        await eventually(lambda: state.draining, "it to drain")
        registry.update(endpoints)
        await eventually(lambda: registry.available == [state], "it to be back", 5)
        await registry.close()


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_an_idle_leader_that_drains_for_its_follower_leaves_routing_though_it_is_listed(role):
    async with listening(leader := Double(hang)):
        registry = WorkerRegistry(lambda: None, GatewayMetrics(), WorkerTransports(PoolCredentials()))
        registry.update({WorkerEndpoint(role, leader.address, "vllm")})
        (state,) = await eventually(lambda: registry.available, "the server")
        leader.state = "draining"
        await eventually(lambda: state.draining and not registry.available, "it to leave routing")
        await registry.close()


def test_load_is_summed_over_engines_and_a_transfer_is_no_lack_of_room():
    state = WorkerState("decode", "", "")
    gauges = ["num_requests_running{} 2.0", "num_requests_waiting{} 3.0", "kv_cache_usage_perc{} 0.25"] * 2
    reasons = [f'num_requests_waiting_by_reason{{reason="{r}"}} 1.0' for r in ("capacity", "deferred")]
    for lines, waiting in ((gauges, 6), (gauges + reasons, 1)):
        messages.record_load(state, "".join(f"vllm:{line}\n" for line in lines))
        assert (state.reported_sequences, state.reported_waiting, state.used_page_share) == (
            10,
            waiting,
            0.25,
        )


@pytest.mark.parametrize("value", ["None", "['a', 'b']", '{"a": "b,c=d} 1"}', "a\\", "# a\nb", ""])
def test_any_label_value_that_the_metrics_library_writes_is_read(value):
    state, registry = WorkerState("decode", "", ""), CollectorRegistry()
    info = Gauge("vllm:cache_config_info", "", ["block_size", "other", "num_gpu_blocks"], registry=registry)
    info.labels(16, value, 200).set(1)
    Gauge("vllm:num_requests_running", "", ["model_name"], registry=registry).labels(value).set(3)
    messages.record_load(state, generate_latest(registry).decode())
    assert (state.prefix_index.capacity, state.reported_sequences) == (100, 3)


@pytest.mark.parametrize(("warm_tokens", "pages"), [(0, 100), (320, 100), (32_000, 1000)])
def test_a_server_is_taken_to_hold_what_its_larger_tier_does(warm_tokens, pages):
    state = WorkerState("decode", "", VllmIdentity(name="m", source="s", warm_tokens=warm_tokens).to_name())
    messages.record_load(state, 'vllm:cache_config_info{block_size="16",num_gpu_blocks="200"} 1.0\n')
    assert state.prefix_index.capacity == pages


@pytest.mark.parametrize("engines", [1, 4])
def test_the_blocks_of_data_parallel_engines_are_counted_once(engines):
    """Each engine's line has the number of blocks of all of them."""
    state, labels = WorkerState("decode", "", ""), f'block_size="16",num_gpu_blocks="{200 * engines}"'
    lines = (f'vllm:cache_config_info{{{labels},engine="{number}"}} 1.0\n' for number in range(engines))
    messages.record_load(state, "".join(lines))
    assert state.prefix_index.capacity == 100 * engines


@pytest.mark.parametrize("every_chunk", [False, True])
async def test_cached_tokens_come_from_the_streams_last_usage(every_chunk):
    """With --enable-force-include-usage every chunk has one, but without the details."""

    async def cached(server, body):
        usage = {"usage": {"prompt_tokens": 40}} if every_chunk else {}
        chunks = [
            {"choices": [{"token_ids": [300], "finish_reason": "length"}], **usage},
            {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 32}}},
        ]
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    async with pool([], [Double(cached)]) as gateway:
        usage = (await gateway.complete(tokens(40, 0))).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 32


def test_a_resumed_sequence_keeps_its_penalties_within_vllms_limits():
    sampling = SamplingParams(0, presence_penalty=0.5, frequency_penalty=1, logit_bias={7: 10, 9000: 1})
    request = EngineRequest(SMOL.name, ModelRevision(SMOL.source, None), "", [1], sampling)
    output = [*range(100, 2000), 7, 7, *[8] * 200]
    biases = messages.with_earlier_penalties(request, output).sampling.logit_bias
    assert [biases[token] for token in (7, 8, 100, 9000)] == [7.5, -100, -1.5, 1]
    assert len(biases) == messages.MAX_BIASES
