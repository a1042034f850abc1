"""Shares one provider's capacity fairly between tenants."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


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
