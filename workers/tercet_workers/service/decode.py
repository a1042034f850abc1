"""Decode's side of a request: one sequence, from its Start message to its last event."""

import asyncio
import logging
import time
from collections.abc import Callable

from tercet_core.models.grammar import GrammarError, GrammarMatcher, GrammarTokenizer
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Sampled
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.loader import KvLoader
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.kv_transfer.pull import KvPullRequest
from tercet_workers.scheduling.sequence import SequenceStatus
from tercet_workers.service.messages import decode_sequence, logprobs_messages, trace_of

log = logging.getLogger(__name__)

_FINISHES = {SequenceStatus.FINISHED_STOP: pb.FINISH_STOP, SequenceStatus.FINISHED_LENGTH: pb.FINISH_LENGTH}
_SCORES_PER_EVENT = 32
"""No more than the tokens of the longest draft, so that an update's events still fit in one message."""


class DecodeHandler:
    """Runs one Start in the engine and emits its events. It is that sequence's `SequenceListener`."""

    def __init__(
        self, start: pb.Start, engine: Engine, peers: PeerChannels, emit: Callable[[pb.Event], None]
    ) -> None:
        """Queues the sequence, or raises RefusedRequestError."""
        self._sequence = decode_sequence(start, engine.model.info)
        self._start = start
        self._engine = engine
        self._emit = emit
        self._created = time.monotonic()
        self._queue_seconds = 0.0
        self._reported = False
        self._trace = trace_of(start.trace)
        self._tokens = 0
        self._unscored = len(start.prompt) - 1 if start.prompt_logprobs else 0
        """How many more samples are the prompt's own tokens."""
        source = start.source if start.HasField("source") else None
        prefill = start.prefill if start.HasField("prefill") else None
        pull = KvPullRequest(engine, peers, self._sequence, start.tenant, source, prefill, self._trace)
        self._loader = KvLoader(pull, on_received=self._on_handoff_done)
        self._compiling: asyncio.Task[None] | None = None
        if start.grammar and engine.model.grammar_tokenizer:
            self._compiling = asyncio.create_task(self._compile(engine.model.grammar_tokenizer))
        else:
            engine.add(self._sequence, self)

    def log_end(self, outcome: str) -> None:
        """Only logs. The gateway records the span, since a worker that dies could not."""
        if self._trace.request_id:
            facts = {"queue_ms": round(1000 * self._queue_seconds, 1), "tokens": self._tokens}
            self._trace.log(log, "decode", self._created, **facts, outcome=outcome)

    def cancel(self) -> None:
        if self._compiling:
            self._compiling.cancel()
            return
        self._loader.stop()
        self._engine.remove(self._sequence)

    def on_admitted(self) -> None:
        if not self._loader.admissions:
            self._queue_seconds = time.monotonic() - self._created
            self._trace.span("queue", self._created)
        self._loader.start()

    def on_preempted(self) -> None:
        self._loader.stop()

    def on_step(self, samples: list[Sampled], status: SequenceStatus) -> None:
        if self._unscored:
            self._send_scores(samples)
        elif samples:
            self._tokens += len(samples)
            event = pb.Event(
                id=self._start.id,
                tokens=[sample.token for sample in samples],
                logprobs=logprobs_messages(samples),
                prompt=None if self._reported else self._report(),
                finish=_FINISHES.get(status, pb.FINISH_UNSPECIFIED),
            )
            self._emit(event)
        if status is SequenceStatus.FINISHED_GRAMMAR_ERROR:
            self._refuse(self._sequence.grammar_error)

    def on_failed(self, message: str) -> None:
        self._loader.stop()
        failure = pb.Failure(code=pb.Failure.CODE_INTERNAL, message=message)
        self._emit(pb.Event(id=self._start.id, failure=failure))

    def _send_scores(self, samples: list[Sampled]) -> None:
        next_token = len(self._start.prompt) - self._unscored
        if [sample.token for sample in samples] != self._start.prompt[next_token : next_token + len(samples)]:
            self.cancel()
            self.on_failed("the back end ignored a mask, so it cannot score a prompt")
            return
        self._unscored -= len(samples)
        for first in range(0, len(samples), _SCORES_PER_EVENT):
            scores = logprobs_messages(samples[first : first + _SCORES_PER_EVENT])
            self._emit(pb.Event(id=self._start.id, prompt_logprobs=scores))

    async def _compile(self, grammar_tokenizer: GrammarTokenizer) -> None:
        start, sequence = self._start, self._sequence
        try:
            sequence.grammar = await asyncio.to_thread(
                GrammarMatcher, grammar_tokenizer, start.grammar, sequence.stop_tokens, start.output[:]
            )
        except GrammarError as error:
            self._refuse(str(error))
        else:
            self._compiling = None
            self._engine.add(sequence, self)

    def _refuse(self, reason: str) -> None:
        failure = pb.Failure(code=pb.Failure.CODE_INVALID, message=f"the grammar cannot be applied: {reason}")
        self._emit(pb.Event(id=self._start.id, failure=failure))

    def _on_handoff_done(self) -> None:
        if not self._reported:
            self._emit(pb.Event(id=self._start.id, prompt=self._report()))

    def _report(self) -> pb.PromptReport:
        self._reported = True
        prompt = self._sequence.prompt_length  # A resumed sequence's pages hold output too.
        return pb.PromptReport(
            cached_tokens=min(self._loader.cached_tokens, prompt),
            transferred_tokens=min(len(self._loader.transferred) * PAGE_TOKENS, prompt),
            queue_seconds=self._queue_seconds,
        )
