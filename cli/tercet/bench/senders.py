"""The three ways to send load: fixed concurrency, timed arrivals, and agents that pause for tools.

Each function returns a record for each request, in the order sent. It appends to `records` as a request
starts, so a caller that passes a list can watch the run, and keeps the results if it cancels the run.
"""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from tercet.bench.client import BenchClient
from tercet.bench.request import BenchChat, BenchRequest, RequestRecord


class ScriptedTurn(NamedTuple):
    """One turn of a simulated agent: after `pause` seconds it sends `text`, a task or a tool's result."""

    pause: float
    text: str
    output_tokens: int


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
            await client.send(request, _add_record(records, request, time.perf_counter()))

    async with asyncio.TaskGroup() as group:
        for _ in range(concurrency):
            group.create_task(user())
    return records


async def run_arrivals(
    client: BenchClient, requests: Iterable[BenchRequest], records: list[RequestRecord] | None = None
) -> list[RequestRecord]:
    """Sends each request at its arrival time, however many are running. They must be sorted by that time."""
    records = [] if records is None else records
    start = None
    async with asyncio.TaskGroup() as group:
        for request in requests:
            start = start or time.perf_counter()
            await _sleep_until(start + request.arrival)
            group.create_task(client.send(request, _add_record(records, request, start + request.arrival)))
            await asyncio.sleep(0)  # Let the request start before the next prompt is built.
    return records


async def run_agents(
    client: BenchClient, agents: Iterable[Iterable[ScriptedTurn]], records: list[RequestRecord] | None = None
) -> list[RequestRecord]:
    """Runs all agents at once. Histories hold the server's real answers, and continue after a failed turn."""
    records = [] if records is None else records

    async def agent(turns: Iterable[ScriptedTurn]) -> None:
        history: tuple[str, ...] = ()
        for turn in turns:
            due = time.perf_counter() + turn.pause
            await _sleep_until(due)
            request = BenchRequest(BenchChat((*history, turn.text)), turn.output_tokens)
            record = await client.send(request, _add_record(records, request, due))
            history = (*history, turn.text, record.text or " ")

    async with asyncio.TaskGroup() as group:
        for turns in agents:
            group.create_task(agent(turns))
    return records


def _add_record(records: list[RequestRecord], request: BenchRequest, due: float) -> RequestRecord:
    records.append(RequestRecord(due, request.output_tokens))
    return records[-1]


async def _sleep_until(due: float) -> None:
    while (wait := due - time.perf_counter()) > 0:  # noqa: ASYNC110 - uvloop's timers can be 1 ms early.
        await asyncio.sleep(wait)
