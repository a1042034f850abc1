"""Finds which parts of each prompt were seen before, and how large a cache must be to still hold them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
PromptSegment = tuple[Hashable, int]
"""The name of a segment of a prompt, and its length in tokens."""


@dataclass(frozen=True)
class PrefixReuse:
    """The LRU reuse distances of the segments that requests share with earlier ones, as parallel arrays."""

    requests: NDArray[np.int64]
    tokens: Floats
    distances: Floats
    """The distinct tokens used since the segment's last use, including its own."""
    count: int

    def within(self, capacity: float) -> Floats:
        """Each request's cached tokens, in an LRU cache of `capacity` tokens."""
        hits = np.bincount(self.requests, self.tokens * (self.distances <= capacity), self.count)
        return hits.astype(np.float64)


class _FenwickTree:
    """Prefix sums over the requests, of the tokens that each was the last to use."""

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
