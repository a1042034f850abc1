"""One sequence's life: queued, placed on a worker, moved to another if that one fails, and ended.

The gateway holds all that is needed to go on, so a move is an ordinary start that carries the output so far.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from tercet_gateway.clients.base import WorkerClient
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.scheduling.dispatcher import Dispatcher
from tercet_gateway.scheduling.reservation import Reservation
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.request import EngineRequest, FinishReason, Logprobs, PrefillReport

log = logging.getLogger(__name__)

MAX_MIGRATIONS = 8
"""Those from a draining worker do not count: a rollout may hand one stream on as often as it has pods."""
MAX_FAILURES_SINCE_TOKEN = 3
"""Failures in a row with no token between them. The request itself may be what brings workers down."""
_SETTLE_SECONDS = 2.0
"""Before a last try. Workers that were lost together are noticed one by one, within this time."""


class TokenConsumer(Protocol):
    def on_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: FinishReason | None
    ) -> None: ...

    def on_error(self, error: RequestError) -> None: ...


class Generation:
    def __init__(self, request: EngineRequest, dispatcher: Dispatcher, consumer: TokenConsumer) -> None:
        self.request = request
        self.output: list[int] = []
        self.report: PrefillReport | None = None
        """The first worker's. A later one would count this request's own pages as cached."""
        self.migrations = 0
        self.worker: WorkerState | None = None
        """The decode worker that has it, or had it last."""
        self.prefer: WorkerState | None = None
        self.avoid: WorkerState | None = None
        self.kv_source: WorkerState | None = None
        """A draining worker that gave it up, and stays until its pages have been fetched."""
        self._release_lender: Callable[[], None] = lambda: None
        self._dispatcher = dispatcher
        self._consumer: TokenConsumer | None = consumer
        """None once the sequence has ended."""
        self._booking: Reservation | None = None
        self._cancel_on_worker: Callable[[], None] | None = None
        self._queued_at = self._placed_at = self._first_at = 0.0
        self._waited = 0.0
        self._fruitless: list[WorkerState | None] = []
        """For each failure since the last token, the worker that was lost in it, if one was."""
        self._failures = 0

    @property
    def queued(self) -> bool:
        return bool(self._queued_at) and self._booking is None and self._consumer is not None

    @property
    def suspect(self) -> bool:
        """It is on its last try. So are the sequences that shared its workers, if it is what kills them."""
        return len(self._fruitless) >= MAX_FAILURES_SINCE_TOKEN - 1

    @property
    def queue_seconds(self) -> float:
        return self._waited + (self.report.queue_seconds if self.report else 0.0)

    def start(self, prefer: WorkerState | None = None) -> None:
        if self._consumer:
            self.prefer = prefer
            self._queued_at = time.monotonic()
            self._dispatcher.submit(self)

    def resubmit(self, request: EngineRequest, *, afresh: bool = False) -> None:
        """Change what a queued sequence waits for. `afresh` drops its output."""
        self._dispatcher.withdraw(self)
        self.request = request
        if afresh:
            self.output, self.report = [], None
        self._dispatcher.submit(self)

    def cancel(self) -> None:
        """At any stage, and any number of times. The consumer hears nothing more."""
        self._consumer = None
        self._dispatcher.withdraw(self)
        self._leave_workers()
        self._let_lender_go()

    def placed(self, booking: Reservation, link: WorkerClient) -> None:
        self._placed_at = time.monotonic()
        self.request.trace.span("queue", self._queued_at, choice=self.request.choice)
        if not self.output:
            self._waited += self._placed_at - self._queued_at
        self.worker, self._booking = booking.route.decode, booking
        self._cancel_on_worker = link.start(self.request, self.output, booking.route, self)

    def on_prefill_done(self, report: PrefillReport) -> None:
        if self.report is None:
            # A handoff that was cut short has left pages of this very prompt in prefill's cache.
            self.report = report._replace(cached_tokens=0) if self.migrations else report
        if self._booking:
            self._dispatcher.on_prefill_done(self._booking)

    def on_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: FinishReason | None
    ) -> None:
        if not self.output and self.worker:
            weights = self.worker.models[self.request.model].fingerprint
            self.request = replace(self.request, fingerprint=weights)
        self.output.extend(tokens)
        if not self._first_at and self._booking:
            self._first_at, self._fruitless = time.monotonic(), []
            self._dispatcher.began(self._booking)
            self._let_lender_go()
        if self._consumer:
            self._consumer.on_tokens(tokens, logprobs, finish)
        if finish:
            self.cancel()

    def on_worker_lost(self, reason: str) -> None:
        if not self._consumer:
            return
        drains = bool(self.worker and self.worker.draining)
        if drains and self._first_at and self._cancel_on_worker and self._dispatcher.can_serve(self.request):
            self.kv_source, self._release_lender = self.worker, self._cancel_on_worker
            self._cancel_on_worker = None
        self._leave_workers("drained" if drains else "lost")
        if not drains:
            self._count_failure()
        if len(self._fruitless) >= MAX_FAILURES_SINCE_TOKEN or self._failures > MAX_MIGRATIONS:
            message = f"{self.migrations + 1} tries on decode workers failed, the last because {reason}"
            self._dispatcher.model_check.start(self.request.model)
            self.on_error(RequestError(502, "worker_failed", message))
            return
        self.request.trace.log(log, "resuming", self._placed_at, after_tokens=len(self.output), reason=reason)
        self.migrations += 1
        self.avoid, self._queued_at = self.worker, 0.0
        if self.suspect and self._fruitless[-1] and not drains:
            asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self.start)
        else:
            self.start()

    def on_error(self, error: RequestError) -> None:
        if consumer := self._consumer:
            self.cancel()
            consumer.on_error(error)

    def _count_failure(self) -> None:
        """A process that has come back was only frozen or cut off, so this request did not kill it."""
        is_up = self._dispatcher.is_up
        self._fruitless = [it for it in self._fruitless if not (it and is_up(it))]
        self._fruitless.append(None if self.worker and is_up(self.worker) else self.worker)
        self._failures += 1

    def _leave_workers(self, outcome: str = "ok") -> None:
        if booking := self._booking:
            self._dispatcher.release(booking)
            if self._cancel_on_worker:
                self._cancel_on_worker()
            began, address = self._first_at or self._placed_at, booking.route.decode.address
            self.request.trace.span(
                "decode", began, worker=address, choice=self.request.choice, outcome=outcome
            )
        self._booking = self._cancel_on_worker = None
        self._first_at = 0.0

    def _let_lender_go(self) -> None:
        if self.kv_source:
            self.kv_source = None
            self._release_lender()
