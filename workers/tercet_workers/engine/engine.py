"""One model's main loop: schedule a step, run it, tell each sequence's owner what came of it.

Steps run on the worker's one compute thread, and owners hear of them on the event loop. While no sequence
gains or loses its place, the compute thread schedules the next step itself and does not wait for that.
With several models, an engine schedules a step only once `ModelSwitcher` has given it the thread.
"""

import asyncio
import logging
import math
import threading
import time
from concurrent.futures import Executor
from typing import NamedTuple, Protocol

from tercet_core.runtime.metrics.worker import ModelMetrics
from tercet_core.settings.process import WorkerSettings
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Row, Sampled
from tercet_workers.engine.overflow import LostPageError, run_folded
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.kv_cache.tiered_cache import TieredCache
from tercet_workers.models.loading import LoadedModel
from tercet_workers.models.switcher import ComputeLease
from tercet_workers.scheduling.admission import AdmissionChanges, SequenceAdmission
from tercet_workers.scheduling.budget import StepBudget
from tercet_workers.scheduling.cost import StepWork
from tercet_workers.scheduling.overflow import OverflowLayout
from tercet_workers.scheduling.page_pool import PagePool
from tercet_workers.scheduling.scheduler import Scheduler, SchedulerLimits, SchedulerOutput
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus

log = logging.getLogger(__name__)

_STUCK_SECONDS = 30.0
_STUCK_FACTOR = 10
_MOST_SETBACKS = 3


class SequenceListener(Protocol):
    """Whoever added a sequence. Calls come on the event loop, must not block, and end with its removal."""

    def on_admitted(self) -> None: ...

    def on_preempted(self) -> None: ...

    def on_step(self, samples: list[Sampled], status: SequenceStatus) -> None:
        """`stage` is the one that these samples led to. The sequence itself may be further on."""

    def on_failed(self, message: str) -> None: ...


_SequenceUpdates = list[tuple[Sequence, list[Sampled], SequenceStatus]]


class _StepResult(NamedTuple):
    step: SchedulerOutput
    seconds: float
    """From the step's scheduling to its end."""
    run_seconds: float
    news: _SequenceUpdates
    error: Exception | None = None


class Engine:
    def __init__(
        self,
        model: LoadedModel,
        compute: Executor,
        store: OffloadStore,
        metrics: ModelMetrics,
        settings: WorkerSettings,
        lease: ComputeLease | None = None,
    ) -> None:
        """Without a `share`, it is the worker's only model."""
        self.model = model
        self.metrics = metrics
        step_tokens = model.backend.max_step_tokens
        self._limits = SchedulerLimits(min(model.backend.max_step_samples, step_tokens), step_tokens)
        self.budget = StepBudget(settings.profile, model.token_seconds)
        pool = PagePool(model.pages, saves=store.exists, changed=store.changed)
        self.admission = SequenceAdmission(
            pool, self._limits.sequences, store, OverflowLayout(model.pages, model.info.layers)
        )
        self._scheduler = Scheduler(self.admission, self._limits, self.budget)
        self._lock = threading.Lock()  # For whatever changes `admission` while steps run.
        self.cache = TieredCache(model, self.admission, self._lock, store)
        self._compute = compute
        self._lease = lease
        self._listeners: dict[Sequence, SequenceListener] = {}
        self._outcomes: asyncio.Queue[_StepResult | None] = asyncio.Queue()
        self._reported: SchedulerOutput | None = None
        self._wakeup = asyncio.Event()
        self._step_deadline = math.inf
        if lease:
            lease.wake, lease.fail = self._wakeup.set, self._fail_all
        self._publish_gauges()

    @property
    def idle(self) -> bool:
        return not self._listeners

    @property
    def stuck(self) -> bool:
        return time.monotonic() > self._step_deadline

    def add_load(self, load: pb.Load) -> None:
        with self._lock:
            admission, running = self.admission, self.admission.interactive
            flex = len(admission.active) - len(running)
            load.running += len(running)
            load.waiting += len(admission.waiting)
            load.flex_running += flex
            load.flex_waiting += len(admission.flex_waiting)
            load.pending_tokens += sum(sequence.pending for sequence in (*running, *admission.waiting))
            load.used_pages += admission.pool.used - (admission.flex_pages() if flex else 0)
            load.total_pages += admission.pool.size

    def add(self, sequence: Sequence, listener: SequenceListener) -> None:
        self._listeners[sequence] = listener
        with self._lock:
            self.admission.add(sequence, time.monotonic())
        self._wakeup.set()

    def remove(self, sequence: Sequence) -> None:
        """Safe at any moment, and more than once."""
        self._listeners.pop(sequence, None)
        self.cache.store.hints.release(sequence)
        with self._lock:
            self.admission.remove(sequence)
        self._wakeup.set()

    def on_page_loaded(self, sequence: Sequence) -> None:
        with self._lock:
            self.admission.on_page_loaded(sequence)

    def on_load_done(self, sequence: Sequence) -> None:
        with self._lock:
            self.admission.on_load_done(sequence)
        self._wakeup.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.cache.run_offloading(self._wakeup.set))
            while True:
                await self._take_steps()

    async def _take_steps(self) -> None:
        loop = asyncio.get_running_loop()
        self._wakeup.clear()
        if self._lease and not self._has_turn(self._lease):
            await self._wakeup.wait()
            return
        now = time.monotonic()
        step = self._scheduler.schedule(now)
        self._announce(step)
        self.cache.request_offload()
        if not step.rows:
            if step.preempted:  # A step that parks admits no flex work, so the next may have some to run.
                self._wakeup.set()
            if self._lease:
                self._lease.stall()
            await self._wakeup.wait()
        elif step.folded:
            await self._take_folded_step(step, now)
        else:
            self._reported = None
            running = loop.run_in_executor(self._compute, self._run_steps, step, now, loop)
            running.add_done_callback(lambda _: self._outcomes.put_nowait(None))
            while outcome := await self._outcomes.get():
                self._report(outcome)
                self.cache.request_offload()
            await running

    def _has_turn(self, lease: ComputeLease) -> bool:
        if not lease.residency.resident:
            self._announce(self._scheduler.admit_ahead(time.monotonic()))
            self.cache.request_offload()
        return lease.acquire(self.admission.priority)

    def _announce(self, changes: AdmissionChanges) -> None:
        for sequence in changes.preempted:
            self.metrics.preemptions.inc()
            self.cache.store.hints.protect(sequence, sequence.keys(sequence.reusable_pages))
            self._listeners[sequence].on_preempted()
        for sequence in changes.admitted:
            self._listeners[sequence].on_admitted()

    async def _take_folded_step(self, step: SchedulerOutput, began: float) -> None:
        [(sequence, row)] = step.rows.items()

        async def run(layers: range) -> list[Sampled]:
            loop = asyncio.get_running_loop()
            return (await loop.run_in_executor(self._compute, self._run, [row], layers))[0]

        try:
            samples = await run_folded(sequence, row, self.cache, self.model.backend, run)
        except LostPageError as lost:
            self._go_back(sequence, lost.number)
        except Exception as error:
            self._fail(step, error)
        else:
            if row.end > sequence.furthest:
                sequence.overflow_retries = 0
            now = time.monotonic()
            self._report(_StepResult(step, now - began, now - began, self._record(step, [samples], now)))

    def _go_back(self, sequence: Sequence, lost_page: int) -> None:
        """It computes again from the lost page on, unless the tiers keep it from getting any further."""
        if not (listener := self._listeners.get(sequence)):
            return
        sequence.overflow_retries += lost_page <= sequence.lost_page
        sequence.lost_page = max(sequence.lost_page, lost_page)
        if sequence.overflow_retries < _MOST_SETBACKS:
            self.admission.preempt(changes := AdmissionChanges(), sequence)
            self._announce(changes)
        else:
            self.remove(sequence)
            listener.on_failed("the context is larger than the hot tier, and the tiers below cannot keep it")

    def _run_steps(self, step: SchedulerOutput, began: float, loop: asyncio.AbstractEventLoop) -> None:
        """On the compute thread, until the event loop has something to decide or falls a step behind."""
        previous = None
        while step.rows:
            start = time.monotonic()
            try:
                results = self._run([*step.rows.values()])
            except Exception as error:
                loop.call_soon_threadsafe(self._outcomes.put_nowait, _StepResult(step, 0, 0, [], error))
                return
            now = time.monotonic()
            with self._lock:
                news = self._record(step, results, now)
                alone = self._lease is None or self._lease.alone
                goes_on = alone and self.admission.steady and self._reported is previous
                following = self._scheduler.schedule(now) if goes_on else SchedulerOutput()
            loop.call_soon_threadsafe(
                self._outcomes.put_nowait, _StepResult(step, now - began, now - start, news)
            )
            previous, step, began = step, following, now

    def _record(self, step: SchedulerOutput, results: list[list[Sampled]], now: float) -> _SequenceUpdates:
        return [
            (sequence, self._scheduler.record(sequence, row, samples, now), sequence.status)
            for (sequence, row), samples in zip(step.rows.items(), results, strict=True)
            if sequence.status is SequenceStatus.RUNNING
        ]

    def _run(self, rows: list[Row], layers: range | None = None) -> list[list[Sampled]]:
        """A step's time limit grows with its work, so a long prompt is not a hang."""
        tokens = sum(row.end - row.start for row in rows)
        allowed = _STUCK_SECONDS + _STUCK_FACTOR * tokens * self.model.token_seconds
        self._step_deadline = time.monotonic() + allowed
        try:
            return self.model.backend.run(rows, layers) if layers else self.model.backend.run(rows)
        finally:
            self._step_deadline = math.inf

    def _report(self, outcome: _StepResult) -> None:
        self._reported = outcome.step
        if self._lease:
            self._lease.step_seconds = outcome.seconds
        if outcome.error:
            self._fail(outcome.step, outcome.error)
            return
        for sequence, samples, status in outcome.news:
            if listener := self._listeners.get(sequence):
                listener.on_step(samples, status)
                if status is not SequenceStatus.RUNNING:
                    self.remove(sequence)
        self._measure(outcome)

    def _measure(self, outcome: _StepResult) -> None:
        rows, metrics = outcome.step.rows.values(), self.metrics
        work = StepWork.of(rows)
        streams = sum(row.samples > 0 for row in rows)
        if outcome.step.folded:
            metrics.overflow_tokens.inc(work.tokens)
        else:
            self.budget.learn(work, streams, outcome.seconds)
            if flex := sum(row.end - row.start for it, row in outcome.step.rows.items() if it.flex):
                metrics.flex_tokens.inc(flex)
        kept = [len(samples) for _, samples, _ in outcome.news if samples]
        metrics.step_seconds.observe(outcome.run_seconds)
        metrics.computed_tokens.inc(work.tokens)
        metrics.sampled_tokens.inc(sum(kept))
        if work.samples > streams:
            metrics.drafted_tokens.inc(work.samples - streams)
            metrics.accepted_tokens.inc(sum(kept) - len(kept))

    def _fail(self, step: SchedulerOutput, error: Exception) -> None:
        log.error("a step of %s failed", self.model.info.name, exc_info=error)
        self.metrics.step_errors.inc()
        for sequence in step.rows:
            if listener := self._listeners.get(sequence):
                self.remove(sequence)
                listener.on_failed(f"the back end failed: {error}")

    def _fail_all(self, message: str) -> None:
        for sequence, listener in list(self._listeners.items()):
            self.remove(sequence)
            listener.on_failed(message)

    def _publish_gauges(self) -> None:
        """They are read when scraped, so steps do not pay for them."""
        metrics, admission, pool = self.metrics, self.admission, self.admission.pool
        metrics.running.set_function(lambda: len(admission.interactive))
        metrics.waiting.set_function(lambda: len(admission.waiting))
        metrics.flex_running.set_function(lambda: sum(it.preemptible for it in admission.active))
        metrics.flex_waiting.set_function(lambda: len(admission.flex_waiting))
        metrics.used_pages.set_function(lambda: pool.used)
        metrics.cached_pages.set_function(lambda: pool.cached)
        metrics.free_pages.set_function(lambda: pool.available - pool.cached)
        metrics.batch_limit.set_function(
            lambda: self.budget.batch_limit(admission.interactive, self._limits.sequences, time.monotonic())
        )
