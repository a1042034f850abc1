"""Draws the progress bar during a run, and measures whether this process keeps up with the load."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tercet.bench.request import RequestRecord
from tercet.bench.summary import percentiles
from tercet_core.runtime.logs import printable

_TICK_SECONDS = 0.05
_DRAW_SECONDS = 0.5
_MAX_CPU = 0.7
_MAX_LAG_SECONDS = 0.01


@dataclass
class ClientOverhead:
    """This process's own CPU use and timer lag during the runs of one level."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    lags: list[float] = field(default_factory=list)
    """How late each timer fired. Timestamps and requests are late by about as much."""

    @property
    def cpu_share(self) -> float:
        return self.cpu_seconds / self.seconds if self.seconds else 0.0

    @property
    def lag_p90(self) -> float:
        lags = percentiles(self.lags)
        return lags.p90 if lags else 0.0

    @property
    def is_bottleneck(self) -> bool:
        return self.cpu_share > _MAX_CPU or self.lag_p90 > _MAX_LAG_SECONDS


@asynccontextmanager
async def monitor_run(
    label: str, records: Sequence[RequestRecord], total: int, overhead: ClientOverhead
) -> AsyncIterator[None]:
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[failed]}", style="red"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
    )
    task = bar.add_task(printable(label), total=total, failed="")
    shown = sys.stderr.isatty()

    async def tick() -> None:
        drawn = time.perf_counter()
        while True:
            due = time.perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            overhead.lags.append(max(0.0, time.perf_counter() - due))
            if shown and due - drawn > _DRAW_SECONDS:
                drawn = due
                ended = sum(record.ended is not None for record in records)
                failed = sum(record.error is not None for record in records)
                bar.update(task, completed=ended, failed=f"{failed} failed" if failed else "", refresh=True)

    if shown:
        bar.start()
    ticker = asyncio.create_task(tick())
    start, cpu_start = time.perf_counter(), time.thread_time()
    try:
        yield
    finally:
        overhead.seconds += time.perf_counter() - start
        overhead.cpu_seconds += time.thread_time() - cpu_start
        ticker.cancel()
        if shown:
            bar.stop()
