"""A queue in which tenants get equal shares of prompt tokens, and each is served in its own order."""

import heapq
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class FairQueue(Generic[_Item]):
    """Start-time fair queueing. A tenant pays for an item when it is served, so one that leaves is free."""

    def __init__(self) -> None:
        self._tenants: dict[_Item, str] = {}
        self._costs: dict[str, dict[_Item, int]] = {}
        self._next_turns: dict[str, int] = {}
        """Of the tenants that wait, and of those that have lately had more than their share."""
        self._now = 0

    def __len__(self) -> int:
        return len(self._tenants)

    def in_order(self) -> Iterator[_Item]:
        """As the queue is now. It may change while this is read."""
        lines = [
            zip(accumulate([self._next_turns[tenant], *costs.values()]), [*costs], strict=False)
            for tenant, costs in self._costs.items()
        ]
        return (item for _, item in heapq.merge(*lines, key=itemgetter(0)))

    def add(self, item: _Item, tenant: str, cost: int) -> None:
        self._tenants[item] = tenant
        self._costs.setdefault(tenant, {})[item] = cost
        self._next_turns.setdefault(tenant, self._now)

    def remove(self, item: _Item, *, served: bool = False) -> None:
        if (tenant := self._tenants.pop(item, None)) is None:
            return
        cost, turn = self._costs[tenant].pop(item), self._next_turns[tenant]
        if not self._costs[tenant]:
            del self._costs[tenant]
        if served:
            self._next_turns[tenant] += cost
        if not self._tenants:
            self._next_turns.clear()
        elif served and turn > self._now:
            self._now = turn
            turns = self._next_turns.items()
            self._next_turns = {name: due for name, due in turns if due > turn or name in self._costs}
        elif tenant not in self._costs and self._next_turns[tenant] <= self._now:
            del self._next_turns[tenant]
