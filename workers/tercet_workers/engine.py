"""One model's main loop: schedule a step, run it, tell each sequence's owner what came of it.

Steps run on the worker's one compute thread, and owners hear of them on the event loop. While no sequence
gains or loses its place, the compute thread schedules the next step itself and does not wait for that.
Models take turns on the thread, a step each.
"""

import asyncio
import logging
import math
import threading
import time
from concurrent.futures import Executor
from typing import NamedTuple, Protocol

from tercet_core.metrics.worker import ModelMetrics
from tercet_core.settings import WorkerSettings
from tercet_workers.backends.base import Row, Sampled
from tercet_workers.cost import Work
from tercet_workers.model import Model
from tercet_workers.pacing import Pacer
from tercet_workers.scheduler import Limits, Scheduler, Step
from tercet_workers.sequence import Sequence, Stage

log = logging.getLogger(__name__)

_STUCK_SECONDS = 30.0
_STUCK_FACTOR = 10


class Owner(Protocol):
    """Whoever added a sequence. Calls come on the event loop, must not block, and end with its removal."""

    def admitted(self) -> None: ...

    def preempted(self) -> None: ...

    def advanced(self, samples: list[Sampled], stage: Stage) -> None:
        """`stage` is the one that these samples led to. The sequence itself may be further on."""

    def failed(self, message: str) -> None: ...


_News = list[tuple[Sequence, list[Sampled], Stage]]


class _Outcome(NamedTuple):
    step: Step
    seconds: float
    """From the step's scheduling to its end."""
    run_seconds: float
    news: _News
    error: Exception | None = None


class Engine:
    def __init__(
        self, model: Model, compute: Executor, metrics: ModelMetrics, settings: WorkerSettings
    ) -> None:
        self.model = model
        self.metrics = metrics
        step_tokens = model.backend.max_step_tokens
        self._limits = Limits(min(model.backend.max_step_samples, step_tokens), step_tokens)
        self._pacer = Pacer(settings.profile, model.token_seconds)
        self.scheduler = Scheduler(model.pages, self._limits, self._pacer)
        self._lock = threading.Lock()  # For whatever changes the scheduler while steps run.
        self._compute = compute
        self._takes_turns = len(settings.models) > 1
        self._owners: dict[Sequence, Owner] = {}
        self._outcomes: asyncio.Queue[_Outcome | None] = asyncio.Queue()
        self._reported: Step | None = None
        self._work = asyncio.Event()
        self._step_deadline = math.inf
        self._publish_gauges()

    @property
    def idle(self) -> bool:
        return not self._owners

    @property
    def stuck(self) -> bool:
        return time.monotonic() > self._step_deadline

    @property
    def pending_tokens(self) -> int:
        with self._lock:
            return sum(sequence.pending for sequence in (*self.scheduler.active, *self.scheduler.waiting))

    def add(self, sequence: Sequence, owner: Owner) -> None:
        self._owners[sequence] = owner
        with self._lock:
            self.scheduler.add(sequence)
        self._work.set()

    def remove(self, sequence: Sequence) -> None:
        """Safe at any moment, and more than once."""
        self._owners.pop(sequence, None)
        with self._lock:
            self.scheduler.remove(sequence)
        self._work.set()

    def page_arrived(self, sequence: Sequence) -> None:
        with self._lock:
            self.scheduler.page_arrived(sequence)

    def handoff_ended(self, sequence: Sequence) -> None:
        with self._lock:
            self.scheduler.handoff_ended(sequence)
        self._work.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._work.clear()
            now = time.monotonic()
            step = self.scheduler.schedule(now)
            self._announce(step)
            if not step.rows:
                await self._work.wait()
                continue
            self._reported = None
            running = loop.run_in_executor(self._compute, self._run_steps, step, now, loop)
            running.add_done_callback(lambda _: self._outcomes.put_nowait(None))
            while outcome := await self._outcomes.get():
                self._report(outcome)
            await running

    def _announce(self, step: Step) -> None:
        for sequence in step.preempted:
            self.metrics.preemptions.inc()
            self._owners[sequence].preempted()
        for sequence in step.admitted:
            self._owners[sequence].admitted()

    def _run_steps(self, step: Step, began: float, loop: asyncio.AbstractEventLoop) -> None:
        """On the compute thread, until the event loop has something to decide or falls a step behind."""
        previous = None
        while step.rows:
            start = time.monotonic()
            try:
                results = self._run([*step.rows.values()], start)
            except Exception as error:
                loop.call_soon_threadsafe(self._outcomes.put_nowait, _Outcome(step, 0, 0, [], error))
                return
            now = time.monotonic()
            with self._lock:
                news: _News = [
                    (sequence, self.scheduler.record(sequence, row, samples, now), sequence.stage)
                    for (sequence, row), samples in zip(step.rows.items(), results, strict=True)
                    if sequence.stage is Stage.RUNNING
                ]
                goes_on = self.scheduler.steady and self._reported is previous and not self._takes_turns
                following = self.scheduler.schedule(now) if goes_on else Step()
            loop.call_soon_threadsafe(
                self._outcomes.put_nowait, _Outcome(step, now - began, now - start, news)
            )
            previous, step, began = step, following, now

    def _run(self, rows: list[Row], start: float) -> list[list[Sampled]]:
        """A step's time limit grows with its work, so a long prompt is not a hang."""
        tokens = sum(row.end - row.start for row in rows)
        self._step_deadline = start + _STUCK_SECONDS + _STUCK_FACTOR * tokens * self.model.token_seconds
        try:
            return self.model.backend.run(rows)
        finally:
            self._step_deadline = math.inf

    def _report(self, outcome: _Outcome) -> None:
        self._reported = outcome.step
        if outcome.error:
            self._fail(outcome.step, outcome.error)
            return
        for sequence, samples, stage in outcome.news:
            if owner := self._owners.get(sequence):
                owner.advanced(samples, stage)
                if stage is not Stage.RUNNING:
                    self.remove(sequence)
        self._measure(outcome)

    def _measure(self, outcome: _Outcome) -> None:
        rows, metrics = outcome.step.rows.values(), self.metrics
        work = Work.of(rows)
        streams = sum(row.samples > 0 for row in rows)
        self._pacer.learn(work, streams, outcome.seconds)
        kept = [len(samples) for _, samples, _ in outcome.news if samples]
        metrics.step_seconds.observe(outcome.run_seconds)
        metrics.computed_tokens.inc(work.tokens)
        metrics.sampled_tokens.inc(sum(kept))
        if work.samples > streams:
            metrics.drafted_tokens.inc(work.samples - streams)
            metrics.accepted_tokens.inc(sum(kept) - len(kept))

    def _fail(self, step: Step, error: Exception) -> None:
        log.error("a step of %s failed", self.model.info.name, exc_info=error)
        self.metrics.step_errors.inc()
        for sequence in step.rows:
            if owner := self._owners.get(sequence):
                self.remove(sequence)
                owner.failed(f"the back end failed: {error}")

    def _publish_gauges(self) -> None:
        """They are read when scraped, so steps do not pay for them."""
        metrics, scheduler, pool = self.metrics, self.scheduler, self.scheduler.pool
        metrics.running.set_function(lambda: len(scheduler.active))
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.used_pages.set_function(lambda: pool.used)
        metrics.cached_pages.set_function(lambda: pool.cached)
        metrics.free_pages.set_function(lambda: pool.available - pool.cached)
        metrics.batch_limit.set_function(
            lambda: self._pacer.batch_limit([*scheduler.active], self._limits.sequences, time.monotonic())
        )
