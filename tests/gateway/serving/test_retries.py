"""Requests that bring their workers down. Doubles play the workers, since no real request does."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from gateway.harness import events, eventually, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import StaticWorkers
from tercet_proto.v1 import worker_pb2 as pb

POISON = 666


async def die_of_poison(worker, deaths):
    """A batch with the poison in it is lost whole. Any other gets its answers."""
    while True:
        batch = [await worker.starts.get()]
        await asyncio.sleep(0.2)
        batch += [worker.starts.get_nowait() for _ in range(worker.starts.qsize())]
        deadly = any(POISON in start.prompt for start in batch)
        deaths += [len(batch)] * deadly
        for start in batch:
            if deadly:
                worker.send(start, failure=pb.Failure(code="CODE_INTERNAL", message="it crashed"))
            else:
                worker.send(start, tokens=[100], finish="FINISH_LENGTH")


async def test_the_culprit_is_given_up_and_those_that_shared_its_batches_are_not():
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as front:
        await front.ready()
        replies, deaths = [front.complete([token]) for token in (1, 2, POISON, 3, 4)], []
        await eventually(lambda: decode.starts.qsize() == 5, "all to be on the worker")
        dying = asyncio.create_task(die_of_poison(decode, deaths))
        assert [(await reply).status_code for reply in replies] == [200, 200, 502, 200, 200]
        assert deaths == [5, 5, 1]
        dying.cancel()


async def test_one_that_fails_after_each_token_ends_with_an_error_event_and_is_billed_for_them():
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as front:
        await front.ready()
        reply = front.complete([1], max_tokens=100, stream=True)
        for count in range(9):
            start = await decode.next_start()
            assert len(start.output) == count
            decode.send(start, tokens=[100], failure=pb.Failure(code="CODE_INTERNAL", message="it crashed"))
        sent = events((await reply).text)
        assert sent[-1]["error"]["code"] == "worker_failed" and "[DONE]" not in sent
        assert front.metric("tercet_tenant_tokens_total", kind="output") == 9
        assert front.metric("tercet_tenant_requests_total", outcome="failed") == 1


@pytest.mark.parametrize(("restarts", "status"), [(False, 200), (True, 502)])
async def test_a_request_that_waits_is_blamed_only_for_workers_that_died(restarts, status):
    async with ScriptedWorker() as one, ScriptedWorker() as other:
        other.starts = one.starts
        async with gateway_inside(StaticWorkers(decode=[one.address, other.address])) as front:
            await front.ready()
            reply = front.complete([1])
            for number in range(3 if restarts else 5):
                await one.next_start()
                await eventually(lambda: front.metric("tercet_gateway_workers") == 2, "both to be back")
                holder = one if one.last_start > other.last_start else other
                holder.info.instance += str(number) * restarts
                holder.hang_up()
            if not restarts:
                start = await one.next_start()
                (one if one.last_start > other.last_start else other).send(
                    start, tokens=[100], finish="FINISH_LENGTH"
                )
            assert (await reply).status_code == status


async def test_a_last_retry_is_not_spent_on_a_third_worker_of_the_same_node():
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(ScriptedWorker()) for _ in range(4)]
        front = await stack.enter_async_context(
            gateway_inside(StaticWorkers(decode=[it.address for it in workers]))
        )
        await front.ready()
        reply = front.complete([1])
        for _ in range(2):
            await eventually(lambda: any(it.starts.qsize() for it in workers), "a try")
            workers.remove(holder := next(it for it in workers if it.starts.qsize()))
            await holder.die()
        await asyncio.sleep(0.3)
        assert not any(it.starts.qsize() for it in workers)
        await workers[0].die()
        await workers[1].answer()
        assert (await reply).status_code == 200


async def test_a_flex_request_on_its_last_retry_holds_up_no_interactive_one():
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as front:
        await front.ready()
        replies, lasts = [], []
        for tier in ("flex", "default"):
            replies.append(front.complete([1], service_tier=tier))
            for _ in range(2):
                decode.send(await decode.next_start(), failure=pb.Failure(code="CODE_INTERNAL"))
            lasts.append(await decode.next_start())
        for start in lasts:
            decode.send(start, tokens=[100], finish="FINISH_LENGTH")
        assert [(await reply).status_code for reply in replies] == [200, 200]
