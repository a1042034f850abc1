"""A queue that gives tenants equal shares of prompt tokens, and keeps each tenant's own order."""

import heapq
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class FairQueue(Generic[_Item]):
    """Start-time fair queueing. A tenant is charged when an item is served, not if it is cancelled."""

    def __init__(self) -> None:
        self._tenants: dict[_Item, str] = {}
        self._costs: dict[str, dict[_Item, int]] = {}
        self._start_times: dict[str, int] = {}
        """The virtual start time of each tenant that waits or has lately had more than its share."""
        self._virtual_time = 0

    def in_order(self) -> Iterator[_Item]:
        """A snapshot, so the queue may change during the iteration."""
        per_tenant = [
            zip(accumulate([self._start_times[tenant], *costs.values()]), [*costs], strict=False)
            for tenant, costs in self._costs.items()
        ]
        return (item for _, item in heapq.merge(*per_tenant, key=itemgetter(0)))

    def add(self, item: _Item, tenant: str, cost: int) -> None:
        self._tenants[item] = tenant
        self._costs.setdefault(tenant, {})[item] = cost
        self._start_times.setdefault(tenant, self._virtual_time)

    def remove(self, item: _Item, *, served: bool = False) -> None:
        tenant = self._tenants.pop(item)
        cost, start = self._costs[tenant].pop(item), self._start_times[tenant]
        if not self._costs[tenant]:
            del self._costs[tenant]
        if served:
            self._start_times[tenant] += cost
        if not self._tenants:
            self._start_times.clear()
        elif served and start > self._virtual_time:
            self._virtual_time = start
            times = self._start_times.items()
            self._start_times = {name: due for name, due in times if due > start or name in self._costs}
        elif tenant not in self._costs and self._start_times[tenant] <= self._virtual_time:
            del self._start_times[tenant]
