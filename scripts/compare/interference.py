"""What long prompts do to streams that are under way: Tercet with a core for each, llama-server with both."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from compare import peer_settings
from compare.load import ServerSet, check
from compare.measurement import Measurement, Target, against_best
from compare.rounds import interleave
from compare.run import BenchRun, RowError
from compare.servers import SPLIT
from tercet.bench.client import BenchClient
from tercet.bench.request import RequestRecord
from tercet.bench.workloads import uniform_requests

STREAMS = 4
PROMPT_TOKENS = 1500
QUIET_TOKENS = 24
"""What each stream gets between one prompt and the next. Near 100, a p99 would miss a stall per prompt."""
_STREAM_TOKENS = 2000
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class InterferenceRound:
    """One long prompt's TTFT, and the gaps between tokens that the streams saw meanwhile."""

    ttft: float
    gaps: list[float]


def measure(run: BenchRun) -> Iterator[Measurement]:
    with ServerSet(run) as group:
        group.add_tercet(SPLIT)
        group.add_llama(peer_settings.LLAMA_INTERFERENCE)
        group.warm_up()

        def turn(name: str) -> InterferenceRound:
            return group.turn(name, partial(_round, name=name, seed=group.seed(name)))

        rounds = interleave({name: partial(turn, name) for name in group.names}, run.rounds(3), warm_up=False)
    pooled = {name: [gap * 1000 for it in each for gap in it.gaps] for name, each in rounds.items()}
    details = group.details() | {
        "all_gaps_ms": {
            name: {"count": len(it), "p50": _percentile(it, 50), "p99": _percentile(it, 99), "max": max(it)}
            for name, it in pooled.items()
        }
    }
    gaps = {name: [_percentile(it.gaps, 99) * 1000 for it in each] for name, each in rounds.items()}
    ttfts = {name: [it.ttft for it in each] for name, each in rounds.items()}
    work = f"{STREAMS} streams and {PROMPT_TOKENS:,}-token prompts"
    yield against_best(f"{work}: p99 gap", "ms", gaps, Target(8), lower_is_better=True, details=details)
    yield against_best(f"{work}: TTFT", "s", ttfts, Target(1), lower_is_better=True)


def gaps_since(records: Sequence[RequestRecord], since: float) -> list[float]:
    return [after - before for it in records for before, after in pairwise(it.chunks) if after > since]


def _percentile(values: Sequence[float], percent: float) -> float:
    return float(np.percentile(values, percent))


async def _round(client: BenchClient, name: str, seed: object) -> InterferenceRound:
    """Starts the streams, sends one prompt among them, and lets them run on until the next would come."""
    records = [RequestRecord(time.perf_counter(), _STREAM_TOKENS) for _ in range(STREAMS)]
    requests = uniform_requests(seed, STREAMS, 8, _STREAM_TOKENS)
    tasks = [asyncio.create_task(client.send(*pair)) for pair in zip(requests, records, strict=True)]

    async def advance(tokens: int) -> None:
        goals = [len(record.chunks) + tokens for record in records]
        while any(len(record.chunks) < goal for record, goal in zip(records, goals, strict=True)):
            if ended := [record for record in records if record.ended]:
                raise RowError(
                    f"a stream from {name} ended early: {ended[0].error or 'it ran out of tokens'}"
                )
            await asyncio.sleep(_POLL_SECONDS)

    try:
        await advance(4)
        (request,) = uniform_requests((seed, "long"), 1, PROMPT_TOKENS, 1)
        long = await client.send(request)
        check(name, [request], [long])
        await advance(QUIET_TOKENS)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    await client.send(next(uniform_requests((seed, "last"), 1, 2, 8)))  # By its end, the streams are gone.
    return InterferenceRound(long.chunks[0] - long.sent, gaps_since(records, long.sent))
