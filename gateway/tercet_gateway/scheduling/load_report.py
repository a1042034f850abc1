"""The load report that autoscaling reads.

The event loop takes a sample twice a second, which costs requests nothing. The metrics thread sums up the
last samples when it is asked.
"""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.reports import (
    LOAD_PATH,
    WINDOW_SECONDS,
    GatewayLoad,
    LoadReport,
    PoolLoad,
    WorkerLoad,
)
from tercet_gateway.routing.worker_state import WorkerState
from tercet_gateway.scheduling.dispatcher import Dispatcher

SAMPLE_SECONDS = 0.5
_STALE_SECONDS = 5.0
_WAITING_SAMPLES = 3
"""A sequence that arrives during a step waits for the next. Only a longer wait shows a lack of room."""


class LoadSample(NamedTuple):
    """The gateway's load over one sampling interval."""

    seconds: float
    levels: Mapping[str, float]
    """Gauges, which are taken to have held for all of `seconds`."""
    counts: Mapping[str, float]
    """How much each counter grew in that time."""


def summarise(samples: Sequence[LoadSample]) -> PoolLoad:
    """Time before the first sample counts as idle: a gateway had no traffic before it started."""
    covered = sum(sample.seconds for sample in samples)
    seconds = max(covered, WINDOW_SECONDS)
    means = dict.fromkeys([*GatewayLoad.model_fields, *WorkerLoad.model_fields], 0.0)
    for sample in samples:
        for name, level in sample.levels.items():
            means[name] += level * sample.seconds / seconds
        for name, count in sample.counts.items():
            means[name] += count / seconds
    complete = covered > WINDOW_SECONDS - SAMPLE_SECONDS
    return PoolLoad(own=GatewayLoad(**means), workers=WorkerLoad(**means), complete=complete)


class LoadMeter:
    """Samples the gateway's load, and serves the report at `/load`."""

    def __init__(self, pool: str, dispatcher: Dispatcher, metrics: GatewayMetrics) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._samples: tuple[LoadSample, ...] = ()  # Replaced whole, since another thread reads it.
        self._sampled_at = time.monotonic()
        self._totals = self._read_totals()
        self._waiting: deque[dict[WorkerState, int]] = deque([{}], _WAITING_SAMPLES)
        metrics.pages[LOAD_PATH] = self._report

    def _report(self) -> str | None:
        """None if the event loop is stuck, because stale figures would be taken for current ones."""
        if time.monotonic() - self._sampled_at > _STALE_SECONDS:
            return None
        return LoadReport(pool=self._pool, **dict(summarise(self._samples))).model_dump_json()

    async def run(self) -> None:
        kept = round(WINDOW_SECONDS / SAMPLE_SECONDS)
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            now, totals = time.monotonic(), self._read_totals()
            counts = {name: max(0, total - self._totals[name]) for name, total in totals.items()}
            sample = LoadSample(now - self._sampled_at, self._read_levels(), counts)
            self._samples = (*self._samples, sample)[-kept:]
            self._sampled_at, self._totals = now, totals

    def _read_totals(self) -> dict[str, float]:
        gaps, gap_seconds = self._metrics.token_gaps()
        return {
            "arrivals": self._dispatcher.arrivals,
            "arriving_tokens": self._dispatcher.arriving_tokens,
            "read_tokens": self._dispatcher.prefilled_tokens,
            "output_tokens": gaps,
            "streams": gap_seconds,
        }

    def _read_levels(self) -> dict[str, float]:
        prefill = [worker for worker in self._dispatcher.registry.available if worker.role == "prefill"]
        decode = [worker for worker in self._dispatcher.registry.available if worker.role == "decode"]
        self._waiting.append({worker: worker.reported_waiting for worker in decode})
        waiting = {worker: min(seen.get(worker, 0) for seen in self._waiting) for worker in decode}
        running = [worker.reported_sequences - worker.reported_waiting for worker in decode]
        queued, for_decode = self._dispatcher.waiting_for_prefill(), self._dispatcher.waiting_for_decode()
        full = {w for w in decode if waiting[w] or (for_decode and not w.has_decode_only_room)}
        return {
            "requests": self._dispatcher.waiting
            + sum(w.inflight.sequences + w.inflight_flex.sequences for w in decode),
            "queued_requests": len(queued),
            "queued_tokens": sum(queued),
            "queued_for_decode": for_decode,
            "reading_tokens": sum(worker.inflight.tokens for worker in prefill),
            "prefill_workers": len(prefill),
            "prefill_busy": sum(worker.reported_sequences > 0 for worker in prefill),
            "decode_workers": len(decode),
            "decode_busy": sum(count > 0 for count in running),
            "decode_running": sum(running),
            "decode_waiting": sum(waiting.values()),
            "decode_fullness": sum(1 if worker in full else worker.used_page_share for worker in decode),
        }
