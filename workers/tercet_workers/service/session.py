"""One gateway's Session stream: commands come in, and one update goes out for each step.

Events accumulate while an update is being written, so a slow reader gets fewer, larger messages and never
blocks the engine.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress

from tercet_proto.transport import HEARTBEAT_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.service.decode import DecodeHandler
from tercet_workers.service.messages import RefusedRequestError
from tercet_workers.service.pause import PauseHandler
from tercet_workers.service.worker import ModelWorker

_EVENTS_PER_UPDATE = 512
"""This many fit in one message, even with the longest drafts and the most log probabilities."""


class GatewaySession:
    """The sequences and pauses that one gateway has on this worker. They end with the stream."""

    def __init__(self, worker: ModelWorker, secrets: Sequence[str]) -> None:
        self.handed_back: set[int] = set()
        """Sequences that were handed back, and whose pages another worker may be about to fetch."""
        self._worker = worker
        self._secrets = secrets
        self._decodes: dict[int, DecodeHandler] = {}
        self._pauses: dict[int, PauseHandler] = {}
        self._events: list[pb.Event] = []
        self._update_due = asyncio.Event()
        self._ending = False

    async def serve(
        self, commands: AsyncIterator[pb.Command], write: Callable[[pb.Update], Awaitable[None]]
    ) -> None:
        """Serve until the gateway stops sending, the call is cancelled, or `end` is called.

        Raises PermissionError once the gateway's secrets are no longer the pool's.
        """
        reader = asyncio.create_task(self._read(commands))
        reader.add_done_callback(lambda _: self.end())
        heartbeat = asyncio.create_task(self._send_heartbeats())
        heartbeat.add_done_callback(lambda _: self.end())
        try:
            with self._worker.cache_feed.watch(self.send_update, self._worker.keys):
                await self._until_unstuck()
                await write(self._update(self._worker.info))
                while self._events or not self._ending:
                    await self._update_due.wait()
                    await self._until_unstuck()
                    await write(self._update())
            for task in (reader, heartbeat):
                if task.done():
                    task.result()
        finally:
            reader.cancel()
            heartbeat.cancel()
            self.end()

    def send_update(self) -> None:
        self._update_due.set()

    def hand_back(self) -> None:
        """Drop what still runs, and tell the gateway to resume it elsewhere. Its pages stay cached."""
        failure = pb.Failure(code=pb.Failure.CODE_UNAVAILABLE, message="the worker is stopping")
        for number, handler in list(self._decodes.items()):
            handler.cancel()
            self.handed_back.add(number)
            self._emit(pb.Event(id=number, failure=failure))

    def end(self) -> None:
        self._ending = True
        self.hand_back()
        while self._pauses:
            self._pauses.popitem()[1].cancel()
        self._update_due.set()

    async def _send_heartbeats(self) -> None:
        """Heartbeats go out even between other updates, which costs less than a timer for each."""
        while self._worker.credentials.admits(self._secrets):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._update_due.set()
        raise PermissionError

    async def _until_unstuck(self) -> None:
        """Send nothing while an engine hangs, so that gateways treat the worker as frozen."""
        while self._worker.is_stuck() and not self._ending:  # noqa: ASYNC110
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _read(self, commands: AsyncIterator[pb.Command]) -> None:
        async for command in commands:
            self._secrets = command.secrets[:] or self._secrets
            for start in command.starts:
                self._start(start)
            for number in (cancels := dict.fromkeys(command.cancels)):
                self.handed_back.discard(number)
                if handler := self._decodes.pop(number, None):
                    handler.cancel()
                    handler.log_end("cancelled")
                elif paused := self._pauses.pop(number, None):
                    paused.cancel()
            # Pauses come last, or cancelling an agent's old pause would undo its new one's retention.
            for pause in command.pauses:
                if pause.id not in cancels:
                    self._pause(pause)

    def _pause(self, pause: pb.Pause) -> None:
        if pause.id not in self._pauses:
            with suppress(RefusedRequestError):
                engine = self._worker.decoder(pause.model)
                self._pauses[pause.id] = PauseHandler(pause, engine, self._worker.peers)

    def _start(self, start: pb.Start) -> None:
        if start.id in self._decodes:
            raise RefusedRequestError(pb.Failure.CODE_INVALID, f"the id {start.id} is in use")
        try:
            engine = self._worker.decoder(start.model)
            self._decodes[start.id] = DecodeHandler(start, engine, self._worker.peers, self._emit)
        except RefusedRequestError as refusal:
            self._worker.metrics.refusals.inc()
            self._emit(pb.Event(id=start.id, failure=pb.Failure(code=refusal.code, message=str(refusal))))

    def _emit(self, event: pb.Event) -> None:
        ends = event.finish or event.HasField("failure")
        if ends and (handler := self._decodes.pop(event.id, None)):
            failure = "handed_back" if event.id in self.handed_back else "failed"
            handler.log_end("ok" if event.finish else failure)
        self._events.append(event)
        self._update_due.set()

    def _update(self, info: pb.WorkerInfo | None = None) -> pb.Update:
        events, self._events = self._events[:_EVENTS_PER_UPDATE], self._events[_EVENTS_PER_UPDATE:]
        if not self._events:
            self._update_due.clear()
        worker = self._worker
        cache = worker.cache_feed.take_changes(self.send_update, worker.holds)
        return pb.Update(info=info, events=events, load=worker.load(), draining=worker.draining, cache=cache)
