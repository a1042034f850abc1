"""Plays the gateway's side of a Session call."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from tercet.conform.errors import ViolationError, require
from tercet_proto.transport import SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb

SessionCall = grpc.aio.StreamStreamCall[pb.Command, pb.Update]


def new_tenant() -> str:
    """A tenant with nothing cached. No real request will ever hit the wrong pages that rules store for it."""
    return f"conform-{secrets.token_hex(8)}"


@dataclass(slots=True)
class SequenceRecord:
    """One sequence's Start message, and the events received for it."""

    start: pb.Start
    events: list[pb.Event] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return [token for event in self.events for token in event.tokens]

    @property
    def logprobs(self) -> list[pb.Logprobs]:
        return [entry for event in self.events for entry in event.logprobs]

    @property
    def report(self) -> pb.PromptReport:
        reports = [event.prompt for event in self.events if event.HasField("prompt")]
        require(len(reports) == 1, f"a sequence had {len(reports)} prompt reports, not one")
        return reports[0]

    @property
    def ending(self) -> str | None:
        """The name of its finish or its failure's code."""
        last = self.events[-1] if self.events else pb.Event()
        if last.HasField("failure"):
            return enum_name(pb.Failure.Code, last.failure.code)
        return enum_name(pb.Finish, last.finish) if last.finish else None


class SessionClient:
    """An open Session call. Its methods read the call as they wait, so only one task may use it at a time."""

    def __init__(self, call: SessionCall, model: str) -> None:
        self.call = call
        self._model = model
        self._runs: dict[int, SequenceRecord] = {}
        self._ids = itertools.count(1)

    def prepare(self, **fields: Any) -> SequenceRecord:
        """A sequence whose Start has not been sent."""
        fields = {"model": self._model, "tenant": new_tenant(), "prompt": [1], "max_tokens": 1, **fields}
        run = SequenceRecord(pb.Start(id=next(self._ids), **fields))
        self._runs[run.start.id] = run
        return run

    async def start(self, **fields: Any) -> SequenceRecord:
        run = self.prepare(**fields)
        await self.call.write(pb.Command(starts=[run.start]))
        return run

    async def generate(self, **fields: Any) -> SequenceRecord:
        return await self.finished(await self.start(**fields))

    async def finished(self, run: SequenceRecord) -> SequenceRecord:
        """Waits for the sequence to end, and requires that it did not fail."""
        await self.until(lambda: run.ending)
        last = run.events[-1]
        require(last.finish, f"a valid sequence failed with {run.ending}: {last.failure.message}")
        return run

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.update()

    async def update(self) -> pb.Update:
        if (update := await self._read()) is None:
            raise ViolationError("the worker ended the session")
        return update

    async def status(self) -> grpc.StatusCode:
        """Reads to the end of the call, and returns its status."""
        try:
            while await self._read():
                pass
        except grpc.aio.AioRpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    async def _read(self) -> pb.Update | None:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                update = await self.call.read()
        except TimeoutError:
            raise ViolationError(f"the session was silent for {SILENCE_SECONDS:.0f} s") from None
        if not isinstance(update, pb.Update):
            return None
        for event in update.events:
            require(event.id in self._runs, f"an event came for the id {event.id}, which was never started")
            run = self._runs[event.id]
            require(not run.ending, f"an event came after a sequence's {run.ending}")
            run.events.append(event)
        return update


def enum_name(enum: Any, number: int) -> str:
    return str(enum.Name(number)) if number in enum.values() else f"the unknown value {number}"
