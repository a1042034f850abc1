"""Which parts of each prompt were seen before, and how large a cache must be to still hold them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
PromptSegment = tuple[Hashable, int]
"""A name for a stretch of a prompt, and its tokens."""


@dataclass(frozen=True)
class PrefixReuse:
    """An entry for each stretch that a request shares with an earlier one."""

    requests: NDArray[np.int64]
    tokens: Floats
    distances: Floats
    """The distinct tokens that have been used since, its own included."""
    count: int

    def within(self, capacity: float) -> Floats:
        """Each request's tokens that a cache of this size holds, if it drops the least recently used."""
        hits = np.bincount(self.requests, self.tokens * (self.distances <= capacity), self.count)
        return hits.astype(np.float64)


class _FenwickTree:
    """A Fenwick tree over the requests: how many tokens each was the last to use."""

    def __init__(self, count: int) -> None:
        self._tree = [0] * (count + 1)
        self._total = 0

    def add(self, index: int, amount: int) -> None:
        self._total += amount
        index += 1
        while index < len(self._tree):
            self._tree[index] += amount
            index += index & -index

    def since(self, index: int) -> int:
        total = self._total
        while index:
            total -= self._tree[index]
            index &= index - 1
        return total


def find_reuse(prompts: Sequence[Sequence[PromptSegment]]) -> PrefixReuse:
    last: dict[Hashable, tuple[int, int]] = {}
    sums, found = _FenwickTree(len(prompts)), []
    for index, pieces in enumerate(prompts):
        distance, unbroken, taken = 0, True, []
        for user, run in groupby(pieces, lambda piece: last.get(piece[0], (-1, 0))[0]):
            if user < 0:
                unbroken = False
                continue
            shared = [(last[name][1], tokens) for name, tokens in run]
            taken.append((user, sum(held for held, _ in shared)))
            distance = max(distance, sums.since(user))  # A page is of no use without those before it.
            if unbroken:
                found.append((index, sum(map(min, shared)), distance))
        for user, tokens in taken:
            sums.add(user, -tokens)
        last.update((name, (index, tokens)) for name, tokens in pieces)
        sums.add(index, sum(tokens for _, tokens in pieces))
    columns = np.array(found, np.float64).reshape(-1, 3).T
    return PrefixReuse(columns[0].astype(np.int64), columns[1], columns[2], len(prompts))
