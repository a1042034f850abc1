"""One model's main loop: schedule a step, run it, record its tokens, and tell each sequence's listener.

Steps run on the worker's one compute thread, and listeners are called on the event loop. While no sequence is
admitted or preempted, the compute thread schedules the next step itself, and the event loop reports the last
one meanwhile. With several models, an engine schedules a step only while it has the `ComputeLease`.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple, Protocol

from tercet_core.runtime.metrics.worker import ModelMetrics
from tercet_core.settings.process import WorkerSettings
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Row, Sampled
from tercet_workers.engine.overflow import LostPageError, OverflowRunner
from tercet_workers.kv_cache.manager import KVCacheManager
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.kv_cache.tiered_cache import TieredCache
from tercet_workers.models.loading import LoadedModel
from tercet_workers.models.switcher import ComputeLease
from tercet_workers.scheduling.admission import AdmissionChanges, SequenceAdmission
from tercet_workers.scheduling.budget import StepBudget
from tercet_workers.scheduling.cost import StepWork
from tercet_workers.scheduling.scheduler import Scheduler, SchedulerLimits, SchedulerOutput
from tercet_workers.scheduling.sequence import Sequence, SequenceStatus

log = logging.getLogger(__name__)

_STUCK_SECONDS = 30.0
_STUCK_FACTOR = 10
_OVERFLOW_FAILURE = "the context is larger than the hot tier, and the tiers below cannot keep it"


class SequenceListener(Protocol):
    """Receives one sequence's events until it is removed. Calls come on the event loop and must not block."""

    def on_admitted(self) -> None: ...

    def on_preempted(self) -> None: ...

    def on_step(self, samples: list[Sampled], status: SequenceStatus) -> None:
        """`status` is the one that these samples led to. The sequence itself may be a step further."""

    def on_failed(self, message: str) -> None: ...


class _StepResult(NamedTuple):
    """What the compute thread tells the event loop about one step."""

    step: SchedulerOutput
    seconds: float
    """From the step's scheduling to its end."""
    run_seconds: float
    updates: list[tuple[Sequence, list[Sampled], SequenceStatus]]


class Engine:
    """Runs one model's sequences. `_step` and `_run_steps` are the loop."""

    def __init__(
        self,
        model: LoadedModel,
        compute: Executor,
        store: OffloadStore,
        metrics: ModelMetrics,
        settings: WorkerSettings,
        lease: ComputeLease | None = None,
    ) -> None:
        """A worker's only model needs no `lease`."""
        self.model = model
        self.metrics = metrics
        self._wakeup = asyncio.Event()
        step_tokens = model.backend.max_step_tokens
        self._limits = SchedulerLimits(min(model.backend.max_step_samples, step_tokens), step_tokens)
        self._hot = KVCacheManager(model, store, on_ready=self._wakeup.set)
        self.admission = SequenceAdmission(self._hot.pool, self._limits.sequences, store, model.info.layers)
        self.budget = StepBudget(settings.profile, model.token_seconds)
        self.cache = TieredCache(self._hot, store, self.admission.wanted_ready)
        self.overflow = OverflowRunner(self.cache, self._run_layers)
        self._scheduler = Scheduler(self.admission, self._limits, self.budget)
        self._compute = compute
        self._lease = lease
        self._listeners: dict[Sequence, SequenceListener] = {}
        self._results: asyncio.Queue[_StepResult | None] = asyncio.Queue()
        self._last_reported: SchedulerOutput | None = None
        self._step_deadline = math.inf
        if lease:
            lease.wake, lease.fail, lease.is_copying = self._wakeup.set, self._fail_all, self._hot.is_copying
        self._publish_gauges()

    @property
    def idle(self) -> bool:
        return not self._listeners

    @property
    def stuck(self) -> bool:
        """True while the back end hangs in a step or a copy."""
        return time.monotonic() > self._step_deadline or self._hot.stuck

    def add_load(self, load: pb.Load) -> None:
        with self._hot.lock:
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
        with self._hot.lock:
            self.admission.add(sequence, time.monotonic())
        self._wakeup.set()

    def remove(self, sequence: Sequence) -> None:
        """Abort a sequence and free its pages. Safe at any moment, and more than once."""
        self._listeners.pop(sequence, None)
        self.cache.store.hints.release(sequence)
        with self._hot.lock:
            self.admission.remove(sequence)
        self._wakeup.set()

    def on_page_loaded(self, sequence: Sequence) -> None:
        with self._hot.lock:
            self.admission.on_page_loaded(sequence)

    def on_load_done(self, sequence: Sequence) -> None:
        with self._hot.lock:
            self.admission.on_load_done(sequence)
        self._wakeup.set()

    async def run(self) -> None:
        """Run steps and offload pages, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self.cache.run_offloading())
            while True:
                self._wakeup.clear()
                if not (self._acquire_compute() and await self._step()):
                    await self._wakeup.wait()

    async def _step(self) -> bool:
        """Schedule and run a step, and any that `_run_steps` adds. Returns False if nothing could run."""
        now = time.monotonic()
        with self._hot.lock:
            step = self._scheduler.schedule(now)
        self._notify(step)
        if step.overflow:  # Its sequence is longer than the hot tier, so it runs a layer at a time.
            await self._run_overflow_step(step, now)
        elif step.rows:
            await self._run_and_report(step, now)
        else:
            self._on_empty_step(step)
        return bool(step.rows)

    def _run_steps(
        self, step: SchedulerOutput, began: float, loop: asyncio.AbstractEventLoop
    ) -> tuple[SchedulerOutput, Exception] | None:
        """On the compute thread: run a step, record it and schedule the next. Returns a step that failed."""
        previous = None
        while step.rows:
            start = time.monotonic()
            try:
                samples = self._run_backend([*step.rows.values()])
            except Exception as error:
                return step, error
            now = time.monotonic()
            with self._hot.lock:
                result = self._record(step, samples, began, start, now)
                continues = self._may_continue(previous)
                following = self._scheduler.schedule(now) if continues else SchedulerOutput()
            loop.call_soon_threadsafe(self._results.put_nowait, result)
            previous, step, began = step, following, now
        return None

    def _may_continue(self, previous: SchedulerOutput | None) -> bool:
        """Whether the compute thread may schedule the next step without returning to the event loop."""
        no_other_model_waits = self._lease is None or self._lease.alone
        reports_keep_up = self._last_reported is previous  # The event loop is at most one step behind.
        return no_other_model_waits and reports_keep_up and self.admission.steady

    async def _run_and_report(self, step: SchedulerOutput, began: float) -> None:
        """Start `_run_steps`, and report each of its results while the next step runs."""
        loop, self._last_reported = asyncio.get_running_loop(), None
        running = loop.run_in_executor(self._compute, self._run_steps, step, began, loop)
        running.add_done_callback(lambda _: self._results.put_nowait(None))
        while result := await self._results.get():
            self._report(result)
            self.cache.request_offload()
        if failure := await running:
            self._fail_step(*failure)

    def _on_empty_step(self, step: SchedulerOutput) -> None:
        if step.preempted:  # A step that preempts admits no flex work, so the next may have some to run.
            self._wakeup.set()
        if self._lease:
            self._lease.stall()  # Other models get the compute thread until this one asks again.

    def _run_backend(
        self, rows: list[Row], layers: range | None = None, prepare: Callable[[], None] = lambda: None
    ) -> list[list[Sampled]]:
        """The time limit grows with the work, so that a long prompt is not taken for a hang."""
        tokens = sum(row.end - row.start for row in rows)
        allowed = _STUCK_SECONDS + _STUCK_FACTOR * tokens * self.model.token_seconds
        self._step_deadline = time.monotonic() + allowed
        try:
            prepare()
            return self.model.backend.run(rows, layers) if layers else self.model.backend.run(rows)
        finally:
            self._step_deadline = math.inf

    def _record(
        self, step: SchedulerOutput, results: list[list[Sampled]], began: float, start: float, now: float
    ) -> _StepResult:
        result = _StepResult(step, now - began, now - start, [])
        for (sequence, row), samples in zip(step.rows.items(), results, strict=True):
            if sequence.status is SequenceStatus.RUNNING:
                kept = self._scheduler.record(sequence, row, samples, now)
                result.updates.append((sequence, kept, sequence.status))
        return result

    def _report(self, result: _StepResult) -> None:
        self._last_reported = result.step
        if self._lease:
            self._lease.step_seconds = result.seconds
        for sequence, samples, status in result.updates:
            if listener := self._listeners.get(sequence):
                listener.on_step(samples, status)
                if status is not SequenceStatus.RUNNING:
                    self.remove(sequence)
        self._measure(result)

    def _acquire_compute(self) -> bool:
        """Whether this model may run the next step. While its weights are out, its sequences load KV."""
        if not self._lease:
            return True
        if not self._lease.residency.resident:
            with self._hot.lock:
                changes = self._scheduler.admit_ahead(time.monotonic())
            self._notify(changes)
        return self._lease.acquire(self.admission.priority)

    def _notify(self, changes: AdmissionChanges) -> None:
        """Call this before the next await, so that no loader writes to a preempted sequence's pages."""
        for sequence in changes.preempted:
            self.metrics.preemptions.inc()
            self.cache.store.hints.protect(sequence, sequence.keys(sequence.reusable_pages))
            self._listeners[sequence].on_preempted()
        for sequence in changes.admitted:
            self._listeners[sequence].on_admitted()
        self.cache.request_offload()

    async def _run_overflow_step(self, step: SchedulerOutput, began: float) -> None:
        [(sequence, row)] = step.rows.items()
        try:
            samples = await self.overflow.run_step(sequence, row)
        except LostPageError as lost:
            if sequence in self._listeners and self.overflow.may_retry(sequence, lost):
                with self._hot.lock:
                    self.admission.preempt(changes := AdmissionChanges(), sequence)
                self._notify(changes)
            else:
                self._fail(sequence, _OVERFLOW_FAILURE)
        except Exception as error:
            self._fail_step(step, error)
        else:
            with self._hot.lock:
                result = self._record(step, [samples], began, began, time.monotonic())
            self._report(result)

    async def _run_layers(
        self, rows: list[Row], layers: range, prepare: Callable[[], None]
    ) -> list[list[Sampled]]:
        return await asyncio.wrap_future(self._compute.submit(self._run_backend, rows, layers, prepare))

    def _fail(self, sequence: Sequence, message: str) -> None:
        if listener := self._listeners.get(sequence):
            self.remove(sequence)
            listener.on_failed(message)

    def _fail_step(self, step: SchedulerOutput, error: Exception) -> None:
        log.error("a step of %s failed", self.model.info.name, exc_info=error)
        self.metrics.step_errors.inc()
        for sequence in step.rows:
            self._fail(sequence, f"the back end failed: {error}")

    def _fail_all(self, message: str) -> None:
        for sequence in list(self._listeners):
            self._fail(sequence, message)

    def _measure(self, result: _StepResult) -> None:
        """Teach the budget what the step cost, and count it in the metrics."""
        rows, metrics = result.step.rows, self.metrics
        work = StepWork.of(rows.values())
        written = {it: row.samples for it, row in rows.items() if row.samples and row.end >= it.prompt_length}
        streams, drafted = len(written), sum(written.values()) - len(written)
        if result.step.overflow:
            metrics.overflow_tokens.inc(work.tokens)
        else:
            self.budget.learn(work, streams, result.seconds)
            if flex := sum(row.end - row.start for it, row in rows.items() if it.flex):
                metrics.flex_tokens.inc(flex)
        kept = [len(samples) for it, samples, _ in result.updates if it in written]
        metrics.step_seconds.observe(result.run_seconds)
        metrics.computed_tokens.inc(work.tokens)
        metrics.sampled_tokens.inc(sum(kept))
        if drafted:
            metrics.drafted_tokens.inc(drafted)
            metrics.accepted_tokens.inc(sum(kept) - len(kept))

    def _publish_gauges(self) -> None:
        """Gauges are computed when scraped, and without the lock, so steps do not pay for them."""
        metrics, admission, pool = self.metrics, self.admission, self._hot.pool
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
