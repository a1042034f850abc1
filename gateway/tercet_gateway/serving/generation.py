"""One sequence from the queue to its last token, across as many workers as it takes.

The gateway holds the request and the output so far. So resuming after a failure is an ordinary start on
another worker, with that output attached.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from tercet_gateway.routing.query import RoutingQuery
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.scheduling.dispatcher import Dispatcher, Reservation
from tercet_gateway.serving.retry import RetryPolicy
from tercet_gateway.types.errors import RequestError, too_long
from tercet_gateway.types.prompt_logprobs import PromptLogprobs
from tercet_gateway.types.request import EngineRequest, FinishReason, Logprobs, PrefillReport, TokenConsumer

log = logging.getLogger(__name__)


class GenerationState(Enum):
    """Where a sequence is. `TRANSITIONS` has the states that may follow each."""

    NEW = auto()
    QUEUED = auto()
    PREFILLING = auto()
    """It is on a worker, which has sent no token yet."""
    DECODING = auto()
    BACKOFF = auto()
    """It has lost its worker, and is not queued again yet."""
    FINISHED = auto()
    """It has completed, failed or been cancelled."""


NEW, QUEUED, PREFILLING, DECODING, BACKOFF, FINISHED = GenerationState
TRANSITIONS: dict[GenerationState, set[GenerationState]] = {
    NEW: {QUEUED, FINISHED},
    QUEUED: {PREFILLING, FINISHED},
    PREFILLING: {DECODING, BACKOFF, FINISHED},
    DECODING: {BACKOFF, FINISHED},
    BACKOFF: {QUEUED, FINISHED},
    FINISHED: set(),
}


class Generation:
    """The state machine of one sequence. The dispatcher and its worker's client call the `on_` methods."""

    def __init__(self, request: EngineRequest, dispatcher: Dispatcher, consumer: TokenConsumer) -> None:
        self.request = request
        self.state = NEW
        self.output: list[int] = []
        self.report: PrefillReport | None = None
        """From the first worker. A later one would count this request's own pages as cached."""
        self.prompt_logprobs: PromptLogprobs | None = None
        """If the request asks for them. They are complete once it has a token."""
        self.embeddings: Sequence[bytes] = ()
        self.migrations = 0
        self.worker: WorkerState | None = None
        """The decode worker that has it, or had it last."""
        self._dispatcher = dispatcher
        self._consumer: TokenConsumer | None = consumer
        self._retries = RetryPolicy()
        self._prefer: WorkerState | None = None
        self._reservation: Reservation | None = None
        self._handed_back: Reservation | None = None
        """The reservation that a draining worker gave up. The worker keeps its pages until cancelled."""
        self._state_since = self._placed_at = self._queued_seconds = 0.0

    @property
    def queue_seconds(self) -> float:
        return self._queued_seconds + (self.report.queue_seconds if self.report else 0.0)

    def start(self, prefer: WorkerState | None = None) -> None:
        if self._transition(QUEUED):
            self._prefer = prefer
            self._submit()

    def resubmit(self, request: EngineRequest, *, drop_output: bool = False) -> None:
        """Replace the request of a queued sequence."""
        self._dispatcher.withdraw(self)
        self.request = request
        if drop_output:
            self.output, self.report = [], None
        self._submit()

    def close(self) -> None:
        """Ends the sequence in any state, and frees what it holds. The consumer gets no further call."""
        self._consumer = None
        self._dispatcher.withdraw(self)
        self._leave_worker("ok")
        self._release_kv_source()
        self._transition(FINISHED)

    def on_scheduled(self, reservation: Reservation) -> None:
        queued_at, route = self._state_since, reservation.route
        self._transition(PREFILLING)
        self._placed_at = self._state_since
        self.request.trace.span("queue", queued_at, choice=self.request.choice)
        if not self.output:
            self._queued_seconds += self._placed_at - queued_at
        if self.request.prompt_logprobs:  # A worker that was lost may have sent a part.
            self.prompt_logprobs = PromptLogprobs()
        self.worker, self._reservation = route.decode, reservation
        client = self._dispatcher.registry.client(route.decode)
        reservation.cancel_on_worker = client.start(self.request.for_worker(), self.output, route, self)

    def on_prefill_done(self, report: PrefillReport) -> None:
        if self.report is None:
            # An interrupted handoff has left pages of this very prompt in prefill's cache.
            self.report = report._replace(cached_tokens=0) if self.migrations else report
        if self._reservation:
            self._dispatcher.on_prefill_done(self._reservation)

    def on_prompt_logprobs(self, logprobs: Sequence[Logprobs]) -> None:
        if self.prompt_logprobs is not None and self.request.prompt_logprobs:
            self.prompt_logprobs.extend(logprobs)

    def on_embeddings(self, vectors: Sequence[bytes]) -> None:
        self.embeddings = vectors

    def on_tokens(self, tokens: list[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> None:
        if self.state is PREFILLING:
            if self.request.prompt_logprobs and (error := self._finish_scoring(tokens, logprobs)):
                self.on_error(error)
                return
            self._on_first_token()
        self.output.extend(tokens)
        if self._consumer:
            self._consumer.on_tokens(tokens, logprobs, finish)
        if finish:
            self.close()

    def on_worker_lost(self, reason: str) -> None:
        if BACKOFF not in TRANSITIONS[self.state]:
            return
        assert self.worker
        worker, registry = self.worker, self._dispatcher.registry
        if worker.draining and self.state is DECODING and registry.can_decode(self.request):
            self._handed_back = self._reservation
        self._leave_worker("drained" if worker.draining else "lost")
        self._transition(BACKOFF)
        delay = 0 if worker.draining else self._retries.on_failure(worker, registry.available)
        if self._retries.exhausted:
            message = f"{self.migrations + 1} tries on decode workers failed, the last because {reason}"
            self._dispatcher.model_check.start(self.request.model)
            self.on_error(RequestError(502, "worker_failed", message))
            return
        self.request.trace.log(log, "resuming", self._placed_at, after_tokens=len(self.output), reason=reason)
        self.migrations += 1
        if delay:
            asyncio.get_running_loop().call_later(delay, self.start)
        else:
            self.start()

    def on_error(self, error: RequestError) -> None:
        if consumer := self._consumer:
            self.close()
            consumer.on_error(error)

    def _transition(self, state: GenerationState) -> bool:
        """False if the table forbids it, as when a cancelled sequence's backoff ends."""
        if allowed := state in TRANSITIONS[self.state]:
            self.state, self._state_since = state, time.monotonic()
        return allowed

    def _submit(self) -> None:
        kv_source = self._handed_back.route.decode if self._handed_back else None
        last_retry = self._retries.on_last_retry
        query = RoutingQuery(self.request, self.output, self._prefer, self.worker, kv_source, last_retry)
        self._dispatcher.submit(self, query)

    def _finish_scoring(self, tokens: list[int], logprobs: Sequence[Logprobs]) -> RequestError | None:
        """Takes the worker's first output. Returns an error if one of the prompt's tokens has no score."""
        prompt = self.request.prompt
        if self.request.max_tokens == 0:
            if tokens != [prompt[-1]]:
                message = (
                    "the prompt fills the context, and its last token is too unlikely to be scored there"
                )
                return too_long(f"{message}; remove a token from its start", "prompt")
            self.on_prompt_logprobs(logprobs)
        if (scored := len(self.prompt_logprobs or ())) != len(prompt) - 1:
            message = f"the decode worker scored {scored} of the prompt's tokens, not {len(prompt) - 1}"
            return RequestError(502, "worker_failed", message)
        return None

    def _on_first_token(self) -> None:
        assert self.worker and self._reservation
        self._transition(DECODING)
        if not self.output:
            fingerprint = self.worker.models[self.request.model].fingerprint
            self.request = replace(self.request, fingerprint=fingerprint, prompt_logprobs=False)
        self._retries.on_token()
        self._dispatcher.release_start(self._reservation)
        self._release_kv_source()

    def _leave_worker(self, outcome: str) -> None:
        if reservation := self._reservation:
            self._dispatcher.release(reservation)
            if reservation is not self._handed_back:
                reservation.cancel_on_worker()
            self._reservation = None
            trace, choice, address = self.request.trace, self.request.choice, reservation.route.decode.address
            trace.span("decode", self._state_since, worker=address, choice=choice, outcome=outcome)

    def _release_kv_source(self) -> None:
        if self._handed_back:
            self._handed_back.cancel_on_worker()
            self._handed_back = None
