"""The report of load and provider states that the operator reads from a tool worker."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence

from tercet_core.settings.reports import WINDOW_SECONDS, ToolProviderState, ToolReport
from tercet_tools.dispatcher import ToolDispatcher
from tercet_tools.providers.base import BUILT_IN

_SAMPLE_SECONDS = 0.25
_SAMPLES = round(WINDOW_SECONDS / _SAMPLE_SECONDS)
_STALE_SECONDS = 5.0

Sample = Mapping[str, tuple[int, int]]
"""Running and queued calls, by provider."""


def busiest(samples: Sequence[Sample]) -> tuple[float, float]:
    """The busiest provider's mean running and queued calls.

    Time before the first sample counts as idle. A provider that is not in the last sample is left out.
    """
    means = [
        (sum(running) / _SAMPLES, sum(queued) / _SAMPLES)
        for name in samples[-1]
        for running, queued in [zip(*(it[name] for it in samples if name in it), strict=True)]
    ]
    return max(means, key=sum, default=(0.0, 0.0))


class ToolLoadReporter:
    """Samples the queues on the event loop, and builds the report on the metrics thread."""

    def __init__(self, pool: str, dispatcher: ToolDispatcher) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES)
        self._sample()

    def page(self) -> str | None:
        """None if the event loop is stuck, so that stale figures are not taken for current ones."""
        sampled_at, samples, tenants = self._latest
        if time.monotonic() - sampled_at > _STALE_SECONDS:
            return None
        listings = {name: it.listing for name, it in self._dispatcher.providers.items()}
        states = {
            name: ToolProviderState(state=it.state, reason=it.reason, tools=len(it.tools))
            for name, it in listings.items()
        }
        running, queued = busiest(samples)
        sandbox = states.pop(BUILT_IN, None)
        return ToolReport(
            pool=self._pool,
            running=running,
            queued=queued,
            capacity=self._dispatcher.capacity,
            tenants=tenants,
            sandbox=sandbox,
            servers=states,
        ).model_dump_json()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._sample()

    def _sample(self) -> None:
        providers, queues = self._dispatcher.providers, self._dispatcher.queues
        up = [name for name, it in providers.items() if it.listing.state == "up"]
        self._samples.append({name: (queues[name].running, queues[name].queued) for name in up})
        tenants = {tenant for it in providers.values() if it.listing.stateful for tenant in it.tenants}
        self._latest = time.monotonic(), tuple(self._samples), len(tenants)
