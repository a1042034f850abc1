"""The work queue's promises, under seeded bursts of requests."""

import asyncio
import random
from collections import Counter

import pytest

from tercet_operator.controller.workqueue import WorkQueue


@pytest.mark.parametrize("seed", range(5))
async def test_one_run_per_key_at_a_time_and_the_last_change_is_seen(seed):
    chance = random.Random(seed)
    edits, seen, running, overlaps = Counter(), {}, set(), []

    async def work(key):
        overlaps.append(key in running)
        running.add(key)
        version = edits[key]
        for _ in range(chance.randrange(6)):
            await asyncio.sleep(0)
        running.discard(key)
        seen[key] = version
        return True

    queue = WorkQueue(work)
    runner = asyncio.create_task(queue.run(3))
    for key in chance.choices("abcde", k=300):
        edits[key] += 1
        queue.add(key)
        await asyncio.sleep(0)
    while queue or running:  # noqa: ASYNC110
        await asyncio.sleep(0)
    runner.cancel()
    assert seen == edits
    assert not any(overlaps)


async def test_a_failure_is_tried_again_unasked():
    results, done = [True, False], asyncio.Event()

    async def work(_):
        if results == [True]:
            done.set()
        return results.pop()

    queue = WorkQueue(work)
    runner = asyncio.create_task(queue.run(1))
    queue.add("pool")
    await asyncio.wait_for(done.wait(), 10)
    runner.cancel()
    assert not results
