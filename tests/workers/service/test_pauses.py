"""Where the pages of a sequence are while it waits for a tool."""

import asyncio

import pytest

from gateway.harness import eventually
from support.processes import running, worker
from support.sessions import new_tenant, random_prompt, session
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.service.pause import SHORT_SECONDS

PAGE, HOT = 8192, 24
PROMPT = random_prompt(6 * 32 + 1)
PAUSE = 1000


@pytest.fixture(params=[12], ids=["warm"])
def small(tiny, request):
    with running(worker("decode", [tiny], hot_bytes=HOT * PAGE, warm_bytes=request.param * PAGE)) as (
        process,
    ):
        yield process


async def paused(opened, seconds):
    tenant = new_tenant()
    await opened.generate(PROMPT, 1, tenant=tenant)
    await opened.send(
        pauses=[pb.Pause(id=PAUSE, model="tiny", tenant=tenant, tokens=PROMPT, seconds=seconds)]
    )
    return tenant


async def flood(opened):
    """Twice what all the tiers hold."""
    for _ in range(12):
        await opened.generate(PROMPT, 1)


def restored(process):
    return process.metric("tercet_kv_read_pages_total", tier="warm")


async def cached(opened, tenant):
    return (await opened.generate(PROMPT, 1, tenant=tenant)).report.cached_tokens


@pytest.mark.parametrize("small", [0, 12], indirect=True, ids=["no lower tier", "warm"])
async def test_pages_outlast_newer_ones_until_the_pause_ends(small):
    async with session(small.address) as opened:
        tenant = await paused(opened, 0.1)
        await flood(opened)
        assert await cached(opened, tenant) == 6 * 32
        await opened.send(cancels=[PAUSE])
        await flood(opened)
        assert await cached(opened, tenant) == 0


@pytest.mark.parametrize("small", [0], indirect=True)
async def test_one_command_may_end_a_pause_and_begin_the_next(small):
    async with session(small.address) as opened:
        tenant = await paused(opened, 0.1)
        again = {"model": "tiny", "tenant": tenant, "tokens": PROMPT}
        await opened.send(cancels=[PAUSE], pauses=[pb.Pause(id=PAUSE + 1, **again)])
        await flood(opened)
        assert await cached(opened, tenant) == 6 * 32
        await opened.send(cancels=[PAUSE + 1, PAUSE + 2], pauses=[pb.Pause(id=PAUSE + 2, **again)])
        await flood(opened)
        assert await cached(opened, tenant) == 0


async def test_pages_are_offloaded_for_a_long_call_and_are_back_before_it_ends(small):
    async with session(small.address) as opened:
        tenant = await paused(opened, SHORT_SECONDS + 3)
        await flood(opened)
        await eventually(lambda: restored(small) == 6, "the pages to come back with no request")
        assert await cached(opened, tenant) == 6 * 32
        assert restored(small) == 6
        await opened.until_empty()


async def test_pages_are_kept_offloaded_for_a_call_that_takes_longer_than_expected(small):
    async with session(small.address) as opened:
        tenant = await paused(opened, 0)
        await asyncio.sleep(SHORT_SECONDS + 0.5)
        await flood(opened)
        assert await cached(opened, tenant) == 6 * 32
        assert restored(small) == 6


async def test_a_pause_holds_nothing_back_from_a_request_and_ends_with_its_session(small):
    async with session(small.address) as first:
        tenant = await paused(first, 0.1)
        wrong = [{"model": "none"}, {"tokens": [10**6]}, {"seconds": float("nan")}]
        await first.send(pauses=[pb.Pause(**{"id": 2000, "model": "tiny"} | it) for it in wrong])
        assert len((await first.generate(random_prompt(HOT * 32 - 40), 8)).tokens) == 8
    async with session(small.address) as second:
        await flood(second)
        assert await cached(second, tenant) == 0
