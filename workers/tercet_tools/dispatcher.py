"""Queues each tool call, from gRPC or from MCP, and runs it on its provider."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from mcp.types import CallToolResult

from tercet_core.runtime.metrics.tools import Outcome, ToolMetrics
from tercet_core.runtime.tracing import current_trace
from tercet_tools.providers.base import ToolListing, ToolProvider
from tercet_tools.providers.results import failure

log = logging.getLogger(__name__)

MAX_QUEUED = 1024
"""Calls that one tenant may have waiting for one provider."""
_STARTING_SECONDS = 10.0
_Confirm = Callable[[], Awaitable[None]]


class CallQueue:
    """Limits concurrent calls. A free slot goes to the tenant with the fewest running, ties in rotation."""

    def __init__(self, capacity: int, *, one_per_tenant: bool = False) -> None:
        """With `one_per_tenant`, each tenant may always run one call, so others' hung calls block nobody."""
        self._one_per_tenant = one_per_tenant
        self._capacity = capacity
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Event]] = {}
        self.running = 0
        self.queued = 0

    def queued_by(self, tenant: str) -> int:
        return len(self._waiting.get(tenant, ()))

    @asynccontextmanager
    async def slot(self, tenant: str) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._waiting.setdefault(tenant, deque()).append(granted)
        self.queued += 1
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._running -= Counter([tenant])
                self.running -= 1
                self._grant()
            else:
                self._waiting[tenant].remove(granted)
                self.queued -= 1
                if not self._waiting[tenant]:
                    del self._waiting[tenant]

    def _grant(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._running.__getitem__)
            if self.running >= self._capacity and (self._running[tenant] or not self._one_per_tenant):
                return
            waiters = self._waiting.pop(tenant)
            waiters.popleft().set()
            if waiters:
                self._waiting[tenant] = waiters
            self._running[tenant] += 1
            self.running += 1
            self.queued -= 1


class ToolDispatcher:
    """The worker's providers, with a queue for each so that a slow provider delays no other."""

    def __init__(self, providers: Sequence[ToolProvider], capacity: int, metrics: ToolMetrics) -> None:
        self.providers = {provider.name: provider for provider in providers}
        self.queues = {it.name: CallQueue(capacity, one_per_tenant=it.per_tenant) for it in providers}
        self.capacity = capacity
        self.next_change = asyncio.Event()
        """Set, and replaced by a new event, whenever a provider's listing or tenants change."""
        self._metrics = {name: metrics.server(name) for name in self.providers}
        for provider in providers:
            provider.on_change = self.notify_change
            self._register_metrics(provider)

    @property
    def idle(self) -> bool:
        return not any(queue.running for queue in self.queues.values())

    def notify_change(self) -> None:
        self.next_change.set()
        self.next_change = asyncio.Event()

    async def listings(self, tenant: str) -> dict[str, ToolListing]:
        """Each provider's tools for this tenant.

        Many clients list only once, so this waits a while for servers that are starting.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_STARTING_SECONDS):
                while any(provider.listing.state == "starting" for provider in self.providers.values()):
                    await self.next_change.wait()
        listings = await asyncio.gather(*(it.listing_for(tenant) for it in self.providers.values()))
        return dict(zip(self.providers, listings, strict=True))

    async def call(
        self, server: str, tool: str, arguments: dict[str, Any], tenant: str, confirm: _Confirm | None = None
    ) -> CallToolResult:
        """`confirm` is awaited when the call leaves the queue. If it raises, the tool does not run."""
        if (provider := self.providers.get(server)) is None:
            return failure(f"there is no server {server[:80]!r}" if server else "python is not on")
        queue, metrics, arrived = self.queues[server], self._metrics[server], time.monotonic()
        refusal = provider.refusal(tool, arguments, tenant)
        if not refusal and queue.queued_by(tenant) >= MAX_QUEUED:
            refusal = f"the call did not run, because {MAX_QUEUED} of yours are waiting"
        if refusal:
            metrics.calls["refused"].inc()
            return failure(refusal)
        provider.admit(tenant)
        async with queue.slot(tenant):
            if confirm:
                await confirm()
            metrics.queue_seconds.observe(waited := time.monotonic() - arrived)
            outcome: Outcome = "cancelled"
            try:
                with metrics.call_seconds.time():
                    result = await provider.call(tool, arguments, tenant)
                outcome = "failed" if result.is_error else "ok"
                return result
            finally:
                metrics.calls[outcome].inc()
                fields = {"server": server, "tool": tool, "outcome": outcome}
                current_trace.get().record(log, "tool", arrived, **fields, queue_ms=round(1000 * waited, 1))

    def _register_metrics(self, provider: ToolProvider) -> None:
        metrics, queue = self._metrics[provider.name], self.queues[provider.name]
        metrics.up.set_function(lambda: provider.listing.state == "up")
        metrics.running.set_function(lambda: queue.running)
        metrics.queued.set_function(lambda: queue.queued)
