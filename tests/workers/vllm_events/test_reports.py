"""From vLLM's sockets, through the middleware in a real HTTP server, to a gateway's index."""

import asyncio
import json
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette

from gateway.harness import eventually
from support.kv_events import ROOT, block_hashes, publishing, removed, short_keys, stored
from support.processes import free_port
from tercet_gateway.clients.vllm import cache_reports
from tercet_gateway.clients.vllm.api import VllmApi
from tercet_gateway.clients.vllm.messages import CAPABILITIES
from tercet_gateway.routing.prefix_index import unpack_keys
from tercet_gateway.routing.worker_state import WorkerState
from tercet_vllm.kv_events import middleware, reporter, subscriber

KEY = "the-key-of-this-server"
A, B, C = ([first, *range(127)] for first in (1000, 2000, 3000))


class Transport(SimpleNamespace):
    listed, tls, scheme, secrets, http_options = True, None, "http", (KEY,), dict


@pytest.fixture
async def pod(monkeypatch):
    """Starts the parts of one server, and gateways that follow it."""
    monkeypatch.setattr(cache_reports, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(middleware, "_CHECK_SECONDS", 0.02)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # pytest's is too long for a socket.
        endpoint, replay = f"ipc://{folder}/events", f"ipc://{folder}/replay"

        def engine(suffix=""):
            return publishing(endpoint + suffix, replay + suffix)

        async def start_engine(suffix=""):
            return await stack.enter_async_context(engine(suffix))

        async def start_api(engines=1):
            settings = {
                "endpoint": endpoint,
                "replay": replay,
                "engines": engines,
                "socket": f"{folder}/pages",
            }
            monkeypatch.setenv(middleware.SETTINGS_VARIABLE, json.dumps(settings))
            return await stack.enter_async_context(api_process())

        async def follow(server):
            api, state = VllmApi(server.address), WorkerState("decode", "", "", capabilities=CAPABILITIES)
            api._transport, api._key = Transport(), KEY
            stack.push_async_callback(api.close)
            stack.callback(asyncio.create_task(cache_reports.follow_cache(api, state)).cancel)
            return state

        yield SimpleNamespace(engine=engine, start_engine=start_engine, start_api=start_api, follow=follow)


@asynccontextmanager
async def api_process():
    app, port = Starlette(), free_port()
    app.add_middleware(middleware.KvPagesMiddleware)
    server = app.state.server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None))
    server.address, server.task = f"127.0.0.1:{port}", asyncio.create_task(server.serve())
    await eventually(lambda: server.started, "the server")
    try:
        yield server
    finally:
        server.should_exit = True
        await server.task
        app.middleware_stack.app._task.cancel()


async def holds(state, *prompts, complete=True):
    keys = {key for it in prompts for key in unpack_keys(b"".join(short_keys(it)))}

    def agrees():
        return (state.prefix_index._reported, state.capabilities.reports_cache) == (keys, complete)

    await eventually(agrees, "the gateway's index", 10)


async def test_every_gateway_learns_the_cache_whenever_and_wherever_it_connects(pod):
    engine, first, second = await pod.start_engine(), await pod.start_api(), await pod.start_api()
    early = await pod.follow(first)
    early.prefix_index.predict([1, 2])
    await engine.subscribed()
    long = list(range(32 * 2100))  # More than one message.
    await engine.publish(stored(A), stored(B), stored(long, len(long)))
    await holds(early, A, B, long)
    assert len(early.prefix_index) == 2108 and early.capabilities.hits_reported_pages
    late = await pod.follow(second)
    await holds(late, A, B, long)
    await engine.publish(removed(*block_hashes(A, 32), *block_hashes(long, len(long))), stored(C))
    await holds(early, B, C)
    await holds(late, B, C)


async def test_batches_that_were_dropped_or_came_too_early_are_replayed(pod):
    await (engine := await pod.start_engine()).publish(stored(A))
    state = await pod.follow(await pod.start_api())
    await engine.subscribed()
    await engine.publish(stored(B))
    await holds(state, A, B)
    await engine.publish(removed(*block_hashes(A, 32)), lost=True)
    await engine.publish(stored(C))
    await holds(state, B, C)
    await engine.publish(removed(*block_hashes(C, 32)))  # So none was applied twice.
    await holds(state, B)


@pytest.mark.parametrize("fault", ["forgotten", "silent", "unreadable"])
async def test_after_a_loss_the_estimate_counts_until_the_engine_restarts(pod, monkeypatch, caplog, fault):
    monkeypatch.setattr(subscriber, "REPLAY_SECONDS", 0.2)
    state = await pod.follow(await pod.start_api())
    async with pod.engine() as engine:
        await engine.subscribed()
        await engine.publish(stored(A))
        await holds(state, A)
        await engine.publish(["BlockStored", A], lost=fault != "unreadable")
        engine.kept.clear()
        if fault == "silent":
            engine.replaying.cancel()
        await engine.publish(stored(B))
        await holds(state, B, complete=False)
    assert "will estimate" in caplog.text
    await asyncio.sleep(0.1)  # ZeroMQ unlinks a closed socket's file in the background.
    await (engine := await pod.start_engine()).subscribed()
    await engine.publish(stored(C))
    await holds(state, C)


async def test_engines_are_kept_apart_and_one_that_is_not_heard_is_estimated(pod):
    first, state = await pod.start_engine(), await pod.follow(await pod.start_api(engines=2))
    await first.subscribed()
    await first.publish(stored(A), stored(B))
    await holds(state, A, B, complete=False)
    await (second := await pod.start_engine("_dp1")).subscribed()
    await second.publish(stored(A))
    await holds(state, A, B)
    await first.publish(removed(*block_hashes(A, 32), *block_hashes(B, 32)))
    await holds(state, A)
    assert [len(it.prefix_index) for it in state.engines] == [0, 4]
    assert not state.capabilities.hits_reported_pages


async def test_a_stream_ends_in_time_and_holds_up_no_exit(pod, monkeypatch):
    engine, server = await pod.start_engine(), await pod.start_api()
    state = await pod.follow(server)
    await engine.subscribed()
    await engine.publish(stored(A))
    await holds(state, A)
    monkeypatch.setattr(middleware, "STREAM_SECONDS", 0.1)
    text = (await get(server, f"Bearer {KEY}")).text
    assert set(json.loads(text.removeprefix("data: "))) == {
        *("engine", "engines", "complete", "hybrid", "added", "removed")
    }
    assert ROOT.hex() not in text
    server.should_exit = True
    await asyncio.wait_for(asyncio.shield(server.task), 10)
    await holds(state, complete=False)


async def test_a_reader_that_falls_behind_is_dropped_and_starts_afresh(pod, monkeypatch):
    engine, state = await pod.start_engine(), await pod.follow(await pod.start_api())
    await engine.subscribed()
    await engine.publish(stored(A))
    await holds(state, A)
    monkeypatch.setattr(reporter, "MAX_BACKLOG_BYTES", -1)
    await engine.publish(removed(*block_hashes(A, 32)), stored(B))
    await holds(state, B)


async def get(server, authorization, method="GET"):
    headers = {"Authorization": authorization} if authorization else {}
    async with httpx.AsyncClient(trust_env=False, verify=False, headers=headers) as client:
        return await client.request(method, f"http://{server.address}{cache_reports.PATH}")


async def test_the_route_needs_the_servers_key(pod, monkeypatch):
    server = await pod.start_api()
    for given in (None, KEY, "Bearer wrong", f"Bearer {KEY}x"):
        for method in ("GET", "OPTIONS"):
            assert (await get(server, given, method)).status_code == 401
    monkeypatch.delenv("VLLM_API_KEY")
    assert (await get(server, "Bearer None")).status_code == 401
