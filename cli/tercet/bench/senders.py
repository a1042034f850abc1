"""When requests are sent: by a fixed number of users, at planned times, or by agents that pause for tools.

Each driver returns a record for each request, in the order sent. It adds a record to `records` as its request
starts, so a caller that passes a list can watch the run, and keeps what was measured if it cancels it.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tercet.bench.client import BenchClient
from tercet.bench.request import BenchChat, BenchRequest, RequestRecord


@dataclass(frozen=True)
class ScriptedTurn:
    """After `pause` seconds, `text` joins the history: the task at first, and later a tool's result."""

    pause: float
    text: str
    output_tokens: int
    sampling: Mapping[str, object] = field(default_factory=dict)


async def run_concurrent(
    client: BenchClient,
    requests: Iterable[BenchRequest],
    concurrency: int,
    records: list[RequestRecord] | None = None,
) -> list[RequestRecord]:
    """Each user sends the next request as soon as its last has ended. Arrival times are not used."""
    records = [] if records is None else records
    waiting = iter(requests)

    async def user() -> None:
        for request in waiting:
            await client.send(request, _begin(records, request, time.perf_counter()))

    async with asyncio.TaskGroup() as group:
        for _ in range(concurrency):
            group.create_task(user())
    return records


async def run_arrivals(
    client: BenchClient, requests: Iterable[BenchRequest], records: list[RequestRecord] | None = None
) -> list[RequestRecord]:
    """Each is sent at its time, however many are still running. They must be in order of arrival."""
    records = [] if records is None else records
    start = None
    async with asyncio.TaskGroup() as group:
        for request in requests:
            start = start or time.perf_counter()
            await _sleep_until(start + request.arrival)
            group.create_task(client.send(request, _begin(records, request, start + request.arrival)))
            await asyncio.sleep(0)  # Let it leave before the next prompt is made.
    return records


async def run_agents(
    client: BenchClient, agents: Iterable[Iterable[ScriptedTurn]], records: list[RequestRecord] | None = None
) -> list[RequestRecord]:
    """All agents run at once. Each history holds the server's own answers, and outlives a failed turn."""
    records = [] if records is None else records

    async def agent(turns: Iterable[ScriptedTurn]) -> None:
        history: tuple[str, ...] = ()
        for turn in turns:
            due = time.perf_counter() + turn.pause
            await _sleep_until(due)
            request = BenchRequest(
                BenchChat((*history, turn.text)), turn.output_tokens, sampling=turn.sampling
            )
            record = await client.send(request, _begin(records, request, due))
            history = (*history, turn.text, record.text or " ")

    async with asyncio.TaskGroup() as group:
        for turns in agents:
            group.create_task(agent(turns))
    return records


def _begin(records: list[RequestRecord], request: BenchRequest, due: float) -> RequestRecord:
    records.append(RequestRecord(due, request.output_tokens))
    return records[-1]


async def _sleep_until(due: float) -> None:
    while (wait := due - time.perf_counter()) > 0:  # noqa: ASYNC110 - uvloop's timers can be 1 ms early.
        await asyncio.sleep(wait)
