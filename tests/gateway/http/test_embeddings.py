"""`/v1/embeddings` before doubles of vLLM, for limits and faults. Real vectors are tested in tests_vllm."""

import asyncio
import base64
import json
import random
import shutil
import struct
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

from gateway.clients.test_vllm import Double, hang, listening
from gateway.harness import QUESTION, eventually, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.settings.process import ModelSettings, StaticWorkers
from tercet_core.settings.reports import LOAD_PATH, LoadReport
from tercet_gateway.clients.vllm import client
from tercet_gateway.scheduling import load_report
from tercet_gateway.text.model import ModelText


def vector(tokens):
    return [len(tokens), sum(tokens)]


async def embed(server, body, vector=vector):
    packed = (base64.b64encode(struct.pack("<2f", *vector(it))).decode() for it in body["input"])
    return web.json_response({"data": [{"index": n, "embedding": it} for n, it in enumerate(packed)][::-1]})


async def crash(server, body):
    server.state = "dead"
    return web.Response(status=500)


@pytest.fixture(scope="module")
def model(text_folders, tmp_path_factory):
    folder = shutil.copytree(text_folders["sentencepiece"], tmp_path_factory.mktemp("embed") / "model")
    (folder / "sentence_bert_config.json").write_text(
        json.dumps({"do_lower_case": True, "max_seq_length": 300})
    )
    return ModelSettings(name="e", source=str(folder), task="embed")


@pytest.fixture
def serving(model, monkeypatch):
    monkeypatch.setattr(client, "POLL_SECONDS", 0.05)

    @asynccontextmanager
    async def serve(*handlers, **settings):
        servers = [Double(it, VllmIdentity(name="e", source=model.source, task="embed")) for it in handlers]
        workers = StaticWorkers(decode=[it.address for it in servers])
        async with (
            listening(*servers),
            gateway_inside(workers, [model], engine="vllm", **settings) as gateway,
        ):
            await gateway.connected(decode=len(servers))
            yield gateway, servers

    return serve


def post(gateway, given, headers=None, **fields):
    body = {"model": "e", "input": given, **fields}
    return asyncio.create_task(gateway.http.post("/v1/embeddings", json=body, headers=headers))


async def test_vectors_keep_their_order_across_batches_and_a_lost_worker(serving):
    chance = random.Random(0)
    inputs = [chance.choices(range(250), k=chance.choice([1, 2, 40, 512])) for _ in range(700)]
    tokens = sum(map(len, inputs))
    async with serving(embed, crash) as (gateway, (_, lost)):
        reply = (await post(gateway, inputs)).json()
        assert [(it["index"], it["embedding"]) for it in reply["data"]] == list(
            enumerate(map(vector, inputs))
        )
        assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
        assert lost.bodies and gateway.metric("tercet_gateway_migrations_total") >= len(lost.bodies)
        assert gateway.metric("tercet_gateway_tokens_total", kind="prompt") == tokens
        assert gateway.metric("tercet_tenant_tokens_total", kind="prompt") == tokens
        counted = gateway.metric(
            "gen_ai_server_request_duration_seconds_count", gen_ai_operation_name="embeddings"
        )
        assert counted == 1


async def test_text_is_encoded_as_sentence_transformers_would(serving, model):
    assert ModelText(Path(model.source), "e").max_context == 300
    async with serving(embed) as (gateway, (server,)):
        await post(gateway, ["The Cat", "the cat", "<s>a</s>", "<S>a</S>"])
        upper, lower, typed, unlike = server.bodies[0]["input"]
        assert upper == lower and lower[0] == 1
        assert [[it for it in tokens if it < 3] for tokens in (typed, unlike)] == [[1, 1, 2], [1]]


@pytest.mark.parametrize(("fault", "dimensions"), [(lambda _: [1, float("nan")], None), (vector, 3)])
async def test_a_vector_that_is_wrong_is_never_returned(serving, fault, dimensions):
    async with serving(lambda *args: embed(*args, fault)) as (gateway, _):
        assert (await post(gateway, "a", dimensions=dimensions)).status_code == 502


async def test_a_client_that_leaves_frees_its_batches_and_starts_no_more(serving):
    async with serving(hang) as (gateway, (server,)):
        reply = post(gateway, [[5]] * 2048)
        await eventually(lambda: len(server.bodies) == 8, "the first batches")
        assert gateway.metric("tercet_gateway_backlog", unit="tokens") == 2048
        reply.cancel()
        await eventually(lambda: not gateway.metric("tercet_gateway_backlog"), "the queue to empty")
        assert len(server.bodies) == 8 and not gateway.metric("tercet_gateway_active_requests")


@pytest.mark.parametrize(("length", "on_server"), [(512, 2), (1, 8)])
async def test_a_backlog_waits_in_the_gateway_where_tenants_take_turns(
    serving, monkeypatch, length, on_server
):
    monkeypatch.setattr(load_report, "SAMPLE_SECONDS", 0.02)
    turns = asyncio.Semaphore(0)

    async def embed_in_turn(server, body):
        await turns.acquire()
        return await embed(server, body)

    async with serving(embed_in_turn, tenant_header="x-team") as (gateway, (server,)):
        replies, batch = [], min(64, 8192 // length)
        for team, token, requests in (("a", 5, 3), ("b", 6, 1)):
            replies += [
                post(gateway, [[token] * length] * 4 * batch, {"x-team": team}) for _ in range(requests)
            ]
            due = (4 * len(replies) - on_server) * batch * length
            await eventually(lambda n=due: gateway.metric("tercet_gateway_queued_tokens") == n, "a queue")

        def load():
            return LoadReport.model_validate_json(gateway.metrics.pages[LOAD_PATH]())

        await eventually(lambda: load().own.queued_for_decode, "autoscaling to see it")
        assert load().workers.decode_fullness and not load().own.queued_requests
        for count in range(on_server, 16):
            await eventually(lambda n=count: len(server.bodies) == n, "the next batch")
            turns.release()
        for _ in range(on_server):
            turns.release()
        assert {reply.status_code for reply in await asyncio.gather(*replies)} == {200}
        assert [body["input"][0][0] for body in server.bodies[on_server:]][:8] == [5, 6] * 4


async def test_bad_input_and_the_wrong_task_are_refused_by_name(serving):
    async with serving(embed) as (gateway, (server,)):
        for given, fields, param, code in (
            ("", {}, "input", "invalid_value"),
            ([], {}, "input", "invalid_value"),
            (["a", ""], {}, "input[1]", "invalid_value"),
            ([[1], [10**6]], {}, "input[1]", "invalid_value"),
            (["a"] * 2049, {}, "input", "invalid_value"),
            ([[5] * 512] * 600, {}, "input", "invalid_value"),
            (["a", "b" * 600], {}, "input[1]", "context_length_exceeded"),
            ("b" * 10**6, {}, "input", "context_length_exceeded"),
            ([5] * 513, {}, "input", "context_length_exceeded"),
            ("a", {"dimensions": 0}, "dimensions", "invalid_value"),
            ("a", {"encoding_format": "int8"}, "encoding_format", "invalid_value"),
            ("a", {"truncate_prompt_tokens": 9}, "truncate_prompt_tokens", "unknown_parameter"),
        ):
            error = (await post(gateway, given, **fields)).json()["error"]
            assert (error["param"], error["code"]) == (param, code)
        for path, body in (
            ("completions", {"prompt": "a"}),
            ("chat/completions", {"messages": QUESTION, "stream": True}),
            ("responses", {"input": "a", "stream": True}),
            ("messages", {"messages": QUESTION, "max_tokens": 1}),
        ):
            reply = await gateway.http.post(f"/v1/{path}", json={"model": "e", **body})
            assert reply.status_code == 400 and "use /v1/embeddings" in reply.text
        assert not server.bodies
    async with ScriptedWorker() as worker, gateway_inside(StaticWorkers(decode=[worker.address])) as gateway:
        reply = await post(gateway, "a", model="smol")
        assert reply.status_code == 400 and "engine: vllm" in reply.text
