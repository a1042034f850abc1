"""One sequence on a decode worker, from its Start to its last event."""

import asyncio
import time
from collections.abc import Callable

from tercet_proto.frames import Page
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Sampled
from tercet_workers.engine import Engine
from tercet_workers.handoff import pull_pages
from tercet_workers.messages import decode_sequence, logprobs_messages
from tercet_workers.peers import Peers
from tercet_workers.sequence import Stage

_FINISHES = {Stage.STOPPED: pb.FINISH_STOP, Stage.EXHAUSTED: pb.FINISH_LENGTH}


class Generation:
    def __init__(
        self, start: pb.Start, engine: Engine, peers: Peers, emit: Callable[[pb.Event], None]
    ) -> None:
        """Queues the sequence, or raises RefusalError."""
        self._sequence = decode_sequence(start, engine.model.info)
        self._start = start
        self._engine = engine
        self._peers = peers
        self._emit = emit
        self._created = time.monotonic()
        self._handoff: asyncio.Task[None] | None = None
        self._admissions = 0
        self._queue_seconds = 0.0
        self._cached_tokens = 0
        self._transferred: set[int] = set()
        self._reported = False
        engine.add(self._sequence, self)

    def cancel(self) -> None:
        self._stop_handoff()
        self._engine.remove(self._sequence)

    def admitted(self) -> None:
        self._admissions += 1
        if self._admissions == 1:
            self._queue_seconds = time.monotonic() - self._created
            self._cached_tokens = self._sequence.computed
            self._engine.metrics.cached_tokens.inc(self._sequence.computed)
        if self._sequence.stage is Stage.RECEIVING:
            self._handoff = asyncio.create_task(self._pull())

    def preempted(self) -> None:
        self._stop_handoff()

    def advanced(self, samples: list[Sampled], stage: Stage) -> None:
        if samples:
            event = pb.Event(
                id=self._start.id,
                tokens=[sample.token for sample in samples],
                logprobs=logprobs_messages(samples),
                prompt=None if self._reported else self._report(),
                finish=_FINISHES.get(stage, pb.FINISH_UNSPECIFIED),
            )
            self._emit(event)

    def failed(self, message: str) -> None:
        failure = pb.Failure(code=pb.Failure.CODE_INTERNAL, message=message)
        self._emit(pb.Event(id=self._start.id, failure=failure))

    async def _pull(self) -> None:
        complete = await pull_pages(self._engine, self._peers, self._start, self._sequence, self._arrived)
        self._engine.handoff_ended(self._sequence)
        if complete:
            self._emit(pb.Event(id=self._start.id, prompt=self._report()))

    def _arrived(self, page: Page) -> None:
        self._transferred.add(page.number)
        # After a preemption, prefill has cached what it computed for this very sequence.
        if page.cached and self._admissions == 1:
            self._cached_tokens += PAGE_TOKENS

    def _stop_handoff(self) -> None:
        if self._handoff:
            self._handoff.cancel()

    def _report(self) -> pb.PromptReport:
        self._reported = True
        prompt = self._sequence.prompt_length  # A resumed sequence's pages hold output too.
        return pb.PromptReport(
            cached_tokens=min(self._cached_tokens, prompt),
            transferred_tokens=min(len(self._transferred) * PAGE_TOKENS, prompt),
            queue_seconds=self._queue_seconds,
        )
