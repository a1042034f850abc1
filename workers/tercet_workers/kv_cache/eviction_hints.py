"""Records which pages sequences are waiting for, so that a full lower tier evicts others first."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence


class EvictionHints:
    """The keys that each owner protects. The event loop changes them; any thread may pick a victim."""

    def __init__(self) -> None:
        self._owners: dict[Hashable, tuple[Sequence[bytes], Counter[bytes]]] = {}
        self._protected: Counter[bytes] = Counter()
        self._needed: Counter[bytes] = Counter()

    def protect(self, owner: Hashable, keys: Sequence[bytes], *, needed: bool = False) -> None:
        """Replace the owner's keys. Set `needed` if it cannot run without them: those are evicted last."""
        counts = self._needed if needed else self._protected
        counts.update(keys)
        self.release(owner)
        self._owners[owner] = keys, counts

    def release(self, owner: Hashable) -> None:
        keys, counts = self._owners.pop(owner, ((), self._protected))
        for key in keys:
            counts[key] -= 1
            if not counts[key]:
                del counts[key]

    def needs(self, key: bytes) -> bool:
        return key in self._needed

    def victim(self, oldest_first: Collection[bytes]) -> bytes:
        for key in oldest_first:
            if key not in self._protected and key not in self._needed:
                return key
        return min(oldest_first, key=self._needed.__contains__)
