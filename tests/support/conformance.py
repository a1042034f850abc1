"""Workers served in the test's own process, where they can be broken, and what `tercet conform` says."""

import asyncio
import dataclasses
from contextlib import asynccontextmanager
from itertools import pairwise

from support.processes import worker
from tercet.conform.suite import ConformOptions, conform
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_workers.models.loading import load_models
from tercet_workers.server import serve

SMALL_HOT_TIER = {"hot_bytes": 2**16, "warm_bytes": 2**18}
"""Half of the tiny model's context, so that only a flex sequence can have all of it."""


@asynccontextmanager
async def served(role, model, wrap=lambda backend, info: backend, **settings):
    """Yields the address of a worker whose back end is `wrap(the real one, its model's info)`."""
    process = worker(role, [model], drain_seconds=0, **settings)
    (loaded,) = await asyncio.to_thread(load_models, process.settings)
    loaded = dataclasses.replace(loaded, backend=wrap(loaded.backend, loaded.info))
    stop = asyncio.Event()
    server = asyncio.create_task(serve(process.settings, [loaded], WorkerMetrics(role), stop))
    try:
        async with asyncio.timeout(60):
            while not await asyncio.to_thread(process.is_ready):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        yield process.address
    finally:
        stop.set()
        await server


def verdicts(lines):
    """For each of pass, FAIL and skip, the rules with what was said of them."""
    found = {"pass": {}, "FAIL": {}, "skip": {}}
    for line, following in pairwise(lines[1:]):
        if not line.startswith(" "):
            verdict, name, _ = line.split(maxsplit=2)
            found[verdict][name] = following.partition("-> ")[2]
    return found


async def judge(address, *rules, **options):
    lines = []
    passed = await conform(address, ConformOptions(rules=rules, **options), lines.append)
    print(*lines, sep="\n")
    assert all(line.isprintable() for line in lines)
    found = verdicts(lines)
    assert passed == (not found["FAIL"])
    return found
