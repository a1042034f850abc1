"""The queue and a sequence's life, with workers that move only when told."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from gateway.harness import events, eventually, gateway_inside, tokens
from gateway.scripted_worker import ScriptedWorker
from support.processes import free_port
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.http.common import sse
from tercet_gateway.scheduling import dispatcher
from tercet_gateway.serving import retry

BROKEN = {"code": "CODE_INTERNAL", "message": "the back end failed"}


@asynccontextmanager
async def scripted(**prefill_settings):
    async with ScriptedWorker("prefill", **prefill_settings) as prefill, ScriptedWorker() as decode:
        workers = StaticWorkers(prefill=[prefill.address], decode=[decode.address])
        async with gateway_inside(workers, drain_seconds=0) as gateway:
            await gateway.ready()
            yield gateway, prefill, decode


async def queued(gateway, count):
    await eventually(
        lambda: gateway.metric("tercet_gateway_queued_requests") == count, f"{count} to be queued"
    )


async def test_prompts_wait_in_order_for_prefill_and_short_ones_pass():
    async with scripted() as (gateway, prefill, decode):
        replies = [gateway.complete(tokens(65, 0))]
        first = await decode.next_start()
        assert (first.prefill.address, first.prefill.instance) == (prefill.address, prefill.info.instance)
        for salt, length in enumerate([200, 100, 70], 1):
            replies.append(gateway.complete(tokens(length, salt)))
            await queued(gateway, salt)
        assert gateway.metric("tercet_gateway_queued_tokens") == 370

        replies.append(gateway.complete(tokens(32, 9)))
        assert not (await decode.answer()).HasField("prefill")
        replies.pop(2).cancel()
        await queued(gateway, 2)
        assert decode.starts.empty()

        decode.send(first, prompt={"transferred_tokens": 64})
        assert [len((await decode.answer()).prompt) for _ in range(2)] == [200, 70]
        decode.send(first, tokens=[100], finish="FINISH_LENGTH")
        assert [(await reply).status_code for reply in replies] == [200] * 4
        assert gateway.metric("tercet_gateway_queued_tokens") == 0


async def test_a_flex_backlog_waits_in_the_gateway_where_tenants_take_turns_and_others_pass():
    async with (
        ScriptedWorker() as decode,
        gateway_inside(
            StaticWorkers(decode=[decode.address]), tenant_header="x-team", drain_seconds=0
        ) as gateway,
    ):
        await gateway.ready()
        replies, backlog = [], -8
        for team, count in (("a", 14), ("b", 2)):
            body = {"model": "smol", "prompt": [5], "service_tier": "flex"}
            posts = (
                gateway.http.post("/v1/completions", json=body, headers={"x-team": team})
                for _ in range(count)
            )
            replies += map(asyncio.create_task, posts)
            backlog += count
            await eventually(
                lambda n=backlog: gateway.metric("tercet_gateway_queued_flex_requests") == n, "a queue"
            )
        ahead = [await decode.next_start() for _ in range(8)]
        gateway.http.headers["x-team"] = "a"
        replies.append(gateway.complete([5]))
        assert not (await decode.answer()).flex
        decode.send(ahead[0], tokens=[100], finish="FINISH_LENGTH")
        assert "".join([(await decode.answer()).tenant for _ in range(8)]) == "ababaaaa"
        for start in ahead[1:]:
            decode.send(start, tokens=[100], finish="FINISH_LENGTH")
        assert {reply.status_code for reply in await asyncio.gather(*replies)} == {200}


@pytest.mark.parametrize("ending", ["client leaves", "worker refuses", "first token", "prefill dies"])
async def test_every_ending_lets_the_next_prompt_go(ending):
    async with scripted() as (gateway, prefill, decode):
        holder = gateway.complete(tokens(65, 0))
        first = await decode.next_start()
        waiter = gateway.complete(tokens(65, 1))
        await queued(gateway, 1)
        match ending:
            case "client leaves":
                holder.cancel()
                await eventually(lambda: decode.cancels == [first.id], "the cancel")
            case "worker refuses":
                decode.send(first, failure={"code": "CODE_TOO_LONG", "message": "too long"})
                assert (await holder).json()["error"]["code"] == "context_length_exceeded"
            case "first token":
                decode.send(first, tokens=[100])
            case "prefill dies":
                await prefill.die()
        assert (await decode.answer()).HasField("prefill") == (ending != "prefill dies")
        assert (await waiter).status_code == 200
        holder.cancel()


async def test_workers_with_other_weights_are_not_paired():
    async with scripted(fingerprint=b"other") as (gateway, _, decode):
        reply = gateway.complete(tokens(65, 0))
        assert not (await decode.answer()).HasField("prefill")
        await reply


async def test_a_flex_request_that_no_worker_can_hold_is_told_what_kv_overflow_needs():
    async with scripted() as (gateway, _, _):
        reply = await gateway.complete(tokens(600, 0), service_tier="flex")
    assert reply.status_code == 400
    assert "no KV overflow, which needs the fused back end" in reply.json()["error"]["message"]


async def test_a_resumed_sequence_is_the_same_request_with_its_output():
    async with scripted() as (gateway, _, decode):
        reply = gateway.complete([5, 6])
        first = await decode.next_start()
        decode.send(first, tokens=[100, 101], prompt={}, failure=BROKEN)
        second = await decode.next_start()
        assert (second.prompt, second.output, second.max_tokens) == ([5, 6], [100, 101], 4)
        assert second.sampling == first.sampling and second.id != first.id
        decode.send(first, tokens=[999])
        decode.send(second, tokens=[102, 103], prompt={"cached_tokens": 2}, finish="FINISH_LENGTH")
        body = (await reply).json()
        assert (body["usage"]["completion_tokens"], body["timings"]["migrations"]) == (4, 1)
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize(
    ("progress", "tries"), [([], retry.MAX_FAILURES_SINCE_TOKEN), ([100], retry.MAX_MIGRATIONS + 1)]
)
async def test_a_request_that_keeps_failing_is_given_up(progress, tries):
    async with scripted() as (gateway, _, decode):
        task = gateway.complete("a", max_tokens=100, stream=True)
        for _ in range(tries):
            decode.send(await decode.next_start(), tokens=progress, failure=BROKEN)
        reply = await task
        last = events(reply.text)[-1] if progress else reply.json()
        assert (reply.status_code, last["error"]["code"]) == (200 if progress else 502, "worker_failed")
        assert "the back end failed" in last["error"]["message"] and decode.starts.empty()
        assert gateway.metric("tercet_gateway_errors_total", code="worker_failed") == 1


async def test_a_stream_with_no_worker_left_is_kept_alive_and_then_ends_with_an_error(monkeypatch):
    monkeypatch.setattr(dispatcher, "WORKER_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.05)
    async with scripted() as (gateway, _, decode):
        task = gateway.complete("a", stream=True)
        decode.send(await decode.next_start(), tokens=[100])
        await eventually(lambda: gateway.metric("tercet_gateway_tokens_total", kind="output"), "the token")
        await decode.die()
        text = (await task).text
        token, last = events(text)
        assert (token["choices"][0]["finish_reason"], last["error"]["code"]) == (None, "no_worker")
        assert "\n\n: " in text


async def test_with_no_worker_bad_requests_are_refused_and_good_ones_wait_a_bounded_time(monkeypatch):
    monkeypatch.setattr(dispatcher, "WORKER_WAIT_SECONDS", 0.1)
    async with gateway_inside(StaticWorkers(decode=[f"127.0.0.1:{free_port()}"])) as gateway:
        assert (await gateway.complete("word " * 9000)).status_code == 400
        reply = await gateway.complete("a", stream=True)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        for path in ("/readyz", "/health"):
            assert "waiting for decode worker" in (await gateway.http.get(path)).text
        assert (await gateway.http.get("/healthz")).status_code == 200


async def test_a_malformed_event_fails_only_its_own_request():
    async with scripted() as (gateway, _, decode):
        harmed = gateway.complete("a", logprobs=0)
        start = await decode.next_start()
        other = gateway.complete("b")
        await eventually(decode.starts.qsize, "the second start")
        decode.send(start, tokens=[100, 101], logprobs=[{}], finish="FINISH_LENGTH")
        await decode.answer()
        assert [reply.status_code for reply in await asyncio.gather(harmed, other)] == [500, 200]
        assert (await other).json()["timings"]["migrations"] == 0


async def test_answers_that_outlast_the_drain_end_with_an_error():
    async with scripted() as (gateway, _, decode):
        stream = gateway.complete("a", stream=True)
        decode.send(await decode.next_start(), tokens=[100])
        whole = gateway.complete("a")
        await decode.next_start()
        await eventually(lambda: gateway.metric("tercet_gateway_tokens_total", kind="output"), "the token")
        gateway.stop.set()
        assert events((await stream).text)[-1]["error"]["code"] == "shutting_down"
        assert (await whole).status_code == 503


async def test_text_follows_the_model_that_workers_serve(text_folders):
    """In a rollout the settings name the new model while the workers still have the old one."""
    async with (
        ScriptedWorker(source=str(text_folders["sentencepiece"])) as decode,
        gateway_inside(StaticWorkers(decode=[decode.address])) as gateway,
    ):
        await gateway.ready()
        reply = gateway.complete("the")
        start = await decode.answer()
        assert (start.prompt[0], len(start.prompt)) == (1, 2)
        assert (await reply).json()["choices"][0]["text"] == "a"


@pytest.mark.parametrize("seed", range(3))
async def test_after_any_mix_of_endings_nothing_is_held(seed):
    chance = random.Random(seed)
    endings = [
        {"tokens": [100], "finish": "FINISH_STOP"},
        {"tokens": [100], "prompt": {}, "finish": "FINISH_LENGTH"},
        {"tokens": [100], "prompt": {}, "failure": BROKEN},
        {"failure": {"code": "CODE_UNAVAILABLE"}},
        {"failure": {"code": "CODE_INVALID"}},
    ]
    async with scripted() as (gateway, _, decode):
        replies = [
            gateway.complete(
                tokens(chance.choice([4, 70, 200]), salt),
                n=chance.choice([1, 3]),
                max_tokens=50,
                service_tier=chance.choice(["flex", "auto"]),
            )
            for salt in range(30)
        ]
        while not all(reply.done() for reply in replies):
            await asyncio.sleep(0.005)
            if not decode.starts.empty():
                decode.send(await decode.next_start(), **chance.choice(endings))
                if chance.random() < 0.2:
                    chance.choice(replies).cancel()
        await eventually(lambda: not gateway.metric("tercet_gateway_active_requests"), "all requests to end")
        assert gateway.metric("tercet_gateway_queued_tokens") == 0
        assert {reply.result().status_code for reply in replies if not reply.cancelled()} <= {200, 400, 502}

        # Prefill has all its room again, and no more: one prompt of two pages fills it.
        replies = [gateway.complete(tokens(65, salt)) for salt in range(3)]
        await eventually(lambda: gateway.metric("tercet_gateway_active_requests") == 3, "three requests")
        assert gateway.metric("tercet_gateway_queued_requests") == 2
        for reply in replies:
            reply.cancel()


@pytest.mark.parametrize("reported", [False, True])
async def test_what_a_failed_try_left_in_a_cache_is_not_counted_as_cached(reported):
    async with scripted() as (gateway, _, decode):
        reply = gateway.complete(tokens(65, 0))
        first = await decode.next_start()
        if reported:
            decode.send(first, prompt={"transferred_tokens": 64})
        decode.send(first, failure=BROKEN)
        report = {"cached_tokens": 64, "transferred_tokens": 64}
        decode.send(await decode.next_start(), prompt=report, tokens=[100], finish="FINISH_LENGTH")
        body = (await reply).json()
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert (body["timings"]["transferred_tokens"], body["timings"]["migrations"]) == (64, 1)
