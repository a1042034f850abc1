"""Workers of two generations come and go under requests, in orders that only scripted workers can promise."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from gateway.harness import events, eventually, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from support.processes import SMOL
from tercet_core.settings.process import StaticWorkers
from tercet_gateway import server
from tercet_gateway.serving import retry
from tercet_gateway.serving.gateway import Gateway

HANDED_BACK = {"code": "CODE_UNAVAILABLE", "message": "the session has ended"}


class Rollout:
    """A gateway whose settings and list of workers a test changes."""

    def __init__(self, stack, inside, gateway):
        self._stack, self.inside, self._gateway = stack, inside, gateway

    def configure(self, **changes):
        self._gateway.configure(self._gateway.settings.model_copy(update=changes), None)

    def want(self, **model):
        self.configure(models=(SMOL.model_copy(update=model),))

    async def add(self, name="smol", **model):
        worker = await self._stack.enter_async_context(ScriptedWorker(**model))
        worker.info.models[0].name = name
        self.configure(workers=StaticWorkers(decode=[*self._gateway.settings.workers.decode, worker.address]))
        await eventually(lambda: worker.sessions, "the gateway to connect")
        return worker

    async def begun(self, worker, **fields):
        """A request that has had one token."""
        before = self.inside.metric("tercet_gateway_tokens_total", kind="output")
        reply = self.inside.complete("the", **fields)
        start = await worker.next_start()
        worker.send(start, tokens=[100])
        await eventually(
            lambda: self.inside.metric("tercet_gateway_tokens_total", kind="output") > before, "the token"
        )
        return reply, start

    async def queued(self, count=1):
        await eventually(lambda: self.inside.metric("tercet_gateway_queued_requests") == count, "the queue")


@pytest.fixture
async def rollout(monkeypatch):
    made = []
    monkeypatch.setattr(server, "Gateway", lambda *given: made.append(Gateway(*given)) or made[0])
    async with gateway_inside(StaticWorkers(decode=[]), drain_seconds=0) as inside, AsyncExitStack() as stack:
        await inside.ready()
        yield Rollout(stack, inside, made[0])


@pytest.fixture
def other(text_folders):
    """A model with another tokenizer, for which "the" is two tokens and token 100 is "a"."""
    return {"source": str(text_folders["sentencepiece"]), "fingerprint": b"b"}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_queued_request_is_tokenised_again_for_the_model_that_comes(rollout, other, stream):
    reply = rollout.inside.complete("the", n=2, stream=stream)
    await rollout.queued()
    rollout.want(source=other["source"])
    new = await rollout.add(**other)
    starts = [await new.answer(), await new.answer()]
    assert [(start.prompt[0], len(start.prompt), start.sampling.choice) for start in starts] == [
        (1, 2, 0),
        (1, 2, 1),
    ]
    assert (await reply).status_code == 200 and "error" not in (await reply).text
    await rollout.queued(0)


async def test_an_answer_that_the_client_has_not_seen_restarts(rollout, other):
    old = await rollout.add()
    reply, start = await rollout.begun(old)
    rollout.want(source=other["source"])
    new = await rollout.add(**other)
    old.drain(start, failure=HANDED_BACK)
    assert not (await new.answer()).output
    body = (await reply).json()
    assert body["choices"][0]["text"] == "a"
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (2, 1)


async def test_a_stream_waits_for_its_own_weights_even_under_the_same_revision(rollout):
    old = await rollout.add()
    reply, start = await rollout.begun(old, stream=True)
    changed = await rollout.add(fingerprint=b"b")
    old.drain(start, failure=HANDED_BACK)
    await rollout.queued()
    await asyncio.sleep(0.5)
    same = await rollout.add()
    assert (await same.answer()).output == [100]
    assert events((await reply).text)[-1] == "[DONE]" and changed.starts.empty()


async def test_a_stream_whose_weights_are_gone_for_good_says_so(rollout, other):
    old = await rollout.add()
    reply, start = await rollout.begun(old, stream=True)
    rollout.want(source=other["source"])
    new = await rollout.add(**other)
    old.drain(start, failure=HANDED_BACK)
    assert events((await reply).text)[-1]["error"]["code"] == "model_replaced"
    assert new.starts.empty()


async def test_a_stream_outlives_a_change_that_is_reverted(rollout, other):
    old = await rollout.add()
    reply, start = await rollout.begun(old, stream=True)
    rollout.want(source=other["source"])
    new = await rollout.add(**other)
    rollout.want()
    old.drain(start, failure=HANDED_BACK)
    await rollout.queued()
    await asyncio.sleep(0.5)
    assert (await (await rollout.add()).answer()).output == [100]
    assert events((await reply).text)[-1] == "[DONE]" and new.starts.empty()


async def test_a_renamed_model_has_both_names_while_its_workers_roll(rollout):
    old = await rollout.add()
    rollout.want(name="renamed")
    early = rollout.inside.complete("the", model="renamed")
    await rollout.queued()
    reply, start = await rollout.begun(old, stream=True)
    assert [it["id"] for it in (await rollout.inside.http.get("/v1/models")).json()["data"]] == ["renamed"]

    new = await rollout.add("renamed")
    await new.answer()
    assert (await early).status_code == 200
    old.drain(start, failure=HANDED_BACK)
    resumed = await new.answer()
    assert (resumed.model, resumed.output) == ("renamed", [100])
    assert events((await reply).text)[-1] == "[DONE]"
    assert (await rollout.inside.complete("the")).status_code == 404


async def test_a_request_for_a_model_that_is_removed_is_not_kept_waiting(rollout, other):
    reply = rollout.inside.complete("the")
    await rollout.queued()
    rollout.want(name="another", source=other["source"])
    await rollout.add("another", **other)
    assert (await reply).json()["error"]["code"] == "model_not_found"


async def test_moves_from_draining_workers_do_not_use_up_a_streams_retries(rollout):
    worker = await rollout.add()
    reply, start = await rollout.begun(worker, stream=True)
    for _ in range(retry.MAX_MIGRATIONS + 1):
        worker.drain(start, failure=HANDED_BACK)
        worker = await rollout.add()
        start = await worker.next_start()
    worker.send(start, tokens=[100], finish="FINISH_LENGTH")
    assert events((await reply).text)[-1] == "[DONE]"


@pytest.mark.parametrize("busy", [False, True])
async def test_a_stopping_gateway_serves_a_last_request_on_each_open_connection(rollout, busy):
    rollout.configure(drain_seconds=60)
    worker, inside = await rollout.add(), rollout.inside
    if busy:
        reply, start = await rollout.begun(worker, stream=True)
    inside.stop.set()
    if busy:
        await asyncio.sleep(0.1)
        worker.send(start, tokens=[100], finish="FINISH_LENGTH")
        assert "connection" not in (await reply).headers
    last = inside.complete("the", stream=busy)
    await worker.answer()
    assert ((await last).status_code, (await last).headers["connection"]) == (200, "close")
