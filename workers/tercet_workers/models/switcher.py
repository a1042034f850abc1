"""Carries out what `ModelScheduler` decides: passes the compute thread between engines, and swaps weights.

It runs on the event loop. Weights are loaded on a thread of their own, one model at a time, while the models
that stay in memory go on with their steps.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from tercet_core.runtime.metrics.worker import WeightMetrics
from tercet_workers.backends.base import Rests, Swaps
from tercet_workers.models.loading import LoadedModel
from tercet_workers.scheduling.model_scheduler import (
    ModelPriority,
    ModelResidency,
    ModelScheduler,
    WeightSwap,
)

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_REST_SECONDS = 5.0


class ComputeLease:
    """One engine's right to run steps. A turn lasts from `acquire` until the next `acquire` or `stall`."""

    def __init__(self, switcher: "ModelSwitcher", model: LoadedModel) -> None:
        self.model = model
        self.residency = ModelResidency(model.weight_bytes, model.resident)
        self.wake: Callable[[], None] = lambda: None
        """Called when `acquire` would succeed."""
        self.fail: Callable[[str], None] = lambda _: None
        """Called if the weights cannot be loaded."""
        self.is_copying: Callable[[], bool] = lambda: False
        self.step_seconds = 0.0
        """How long the engine's last step took."""
        self._switcher = switcher
        self._has_turn = False
        self._rest_timer: asyncio.TimerHandle | None = None

    @property
    def alone(self) -> bool:
        """True if no other model has work, so that a turn may have many steps. Any thread may ask."""
        return not any(it.priority for it in self._switcher.scheduler.models if it is not self.residency)

    def acquire(self, priority: ModelPriority) -> bool:
        """End the last turn, report the engine's priority, and return whether it has the next turn."""
        switcher, now = self._switcher, time.monotonic()
        self._end_turn(now)
        if priority != self.residency.priority:
            self._plan_rest(priority)
        switcher.scheduler.set_priority(self.residency, priority, now)
        if switcher.holder is self and priority < ModelPriority.FLEX:
            switcher.holder = None
        switcher.decide(asking=self)
        self._has_turn = switcher.holder is self
        return self._has_turn

    def stall(self) -> None:
        """End a turn in which the engine had nothing to run."""
        self._end_turn(time.monotonic())
        self.residency.stalled = True
        self._switcher.decide()

    def _end_turn(self, now: float) -> None:
        if self._has_turn:
            if self.step_seconds:
                self._switcher.scheduler.on_step_done(self.residency, self.step_seconds, now)
            self._has_turn, self._switcher.holder, self.step_seconds = False, None, 0.0

    def _plan_rest(self, priority: ModelPriority) -> None:
        if self._rest_timer:
            self._rest_timer.cancel()
        if not priority and isinstance(backend := self.model.backend, Rests):
            self._rest_timer = asyncio.get_running_loop().call_later(_REST_SECONDS, self._rest, backend)

    def _rest(self, backend: Rests) -> None:
        """Only the event loop starts steps and copies, so none can begin during this call."""
        if self.is_copying():
            self._rest_timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._rest, backend)
        else:
            backend.rest()


class ModelSwitcher:
    """Gives out the leases of a worker's models, and loads and unloads their weights."""

    def __init__(self, models: Sequence[LoadedModel], budget: int | None, metrics: WeightMetrics) -> None:
        self.leases = [ComputeLease(self, model) for model in models]
        self._lease_of = {lease.residency: lease for lease in self.leases}
        self.scheduler = ModelScheduler([*self._lease_of], budget or sum(it.weight_bytes for it in models))
        self.holder: ComputeLease | None = None
        self._metrics = metrics
        self._incoming: ModelResidency | None = None
        self._swaps: asyncio.Queue[WeightSwap] = asyncio.Queue()
        self._poll: asyncio.TimerHandle | None = None
        metrics.limit_bytes.set(self.scheduler.budget)
        self._publish()

    def absent(self) -> list[str]:
        """The models whose weights are neither in memory nor being loaded."""
        away = (it for it in self.leases if not it.residency.resident and it.residency is not self._incoming)
        return [it.model.info.name for it in away]

    def decide(self, asking: ComputeLease | None = None) -> None:
        scheduler, now = self.scheduler, time.monotonic()
        if not self._incoming and (swap := scheduler.next_swap(now)):
            if self.holder and self.holder.residency in swap.outgoing:
                return  # It is decided again when that step ends.
            for residency in swap.outgoing:
                scheduler.on_unloaded(residency, now)
            self._incoming = swap.incoming
            self._swaps.put_nowait(swap)
        if not self.holder and (chosen := scheduler.next_step(now)):
            scheduler.on_turn_start(chosen, now)
            self.holder = self._lease_of[chosen]
            if self.holder is not asking:
                self.holder.wake()
        if not self._poll and any(it.priority and not it.resident for it in scheduler.models):
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._on_poll)

    async def run_swaps(self) -> None:
        """Run the swaps that `decide` queues, until cancelled."""
        loader = ThreadPoolExecutor(1, thread_name_prefix="weights")
        try:
            while True:
                await self._swap(await self._swaps.get(), loader)
                self._incoming = None
                self._publish()
                self.decide()
        finally:
            loader.shutdown(wait=False)

    async def _swap(self, swap: WeightSwap, loader: ThreadPoolExecutor) -> None:
        lease, began = self._lease_of[swap.incoming], time.monotonic()
        name, waiting_since = lease.model.info.name, lease.residency.waiting_since
        self._publish()

        def load() -> None:
            for residency in swap.outgoing:
                cast(Swaps, self._lease_of[residency].model.backend).unload_weights()
            cast(Swaps, lease.model.backend).load_weights()

        try:
            await asyncio.get_running_loop().run_in_executor(loader, load)
        except Exception as error:
            log.exception("cannot load the weights of %s", name)
            self.scheduler.set_priority(lease.residency, ModelPriority.NONE, time.monotonic())
            lease.fail(f"cannot load the weights of {name}: {error}")
            return
        now = time.monotonic()
        self.scheduler.on_loaded(lease.residency, now - began, now)
        self._metrics.loads(name).inc()
        self._metrics.load_seconds.observe(now - began)
        self._metrics.wait_seconds.observe(now - waiting_since)

    def _on_poll(self) -> None:
        """A quantum can end while nothing runs."""
        self._poll = None
        self.decide()

    def _publish(self) -> None:
        self._metrics.resident_bytes.set(sum(it.size for it in self.scheduler.models if it.resident))
        for lease in self.leases:
            self._metrics.resident(lease.model.info.name).set(lease.residency.resident)
