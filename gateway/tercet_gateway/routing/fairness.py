"""A queue in which tenants get equal shares of prompt tokens, and each is served in its own order."""

from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class FairQueue(Generic[_Item]):
    """Start-time fair queueing: an item's turn comes when its tenant's earlier ones have been paid for."""

    def __init__(self) -> None:
        self._turns: dict[_Item, int] = {}
        self._paid_at: dict[str, int] = {}
        self._now = 0

    def __len__(self) -> int:
        return len(self._turns)

    def in_order(self) -> list[_Item]:
        return sorted(self._turns, key=self._turns.__getitem__)

    def add(self, item: _Item, tenant: str, cost: int) -> None:
        self._turns[item] = turn = max(self._now, self._paid_at.get(tenant, 0))
        self._paid_at[tenant] = turn + cost

    def remove(self, item: _Item, *, served: bool = False) -> None:
        turn = self._turns.pop(item, None)
        if not self._turns:
            self._paid_at.clear()
        elif served and turn is not None and turn > self._now:
            self._now = turn
            self._paid_at = {tenant: paid for tenant, paid in self._paid_at.items() if paid > turn}
