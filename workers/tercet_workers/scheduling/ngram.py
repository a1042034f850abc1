"""N-gram speculation: drafts the tokens that followed the longest earlier copy of a sequence's last ones.

Every new token shows whether the proposal was right, even if it never ran as a draft. So acceptance rates are
measured at no cost, for each length of match, and a sequence whose repeats mislead soon gets no drafts.
"""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from itertools import count, cycle, islice

_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
"""Matches from one of these lengths up to the next share an acceptance rate."""
_PRIOR_TRIES = 3


class AcceptanceRate:
    """How often the next token has lately continued a match, by its length."""

    def __init__(self, memory: int, prior: "AcceptanceRate | None" = None) -> None:
        """It remembers about `memory` tries. `prior` stands in while there are few, and learns too."""
        self._kept = 1 - 1 / memory
        self._prior = prior
        self._hits = [0.0] * len(_LENGTHS)
        self._tries = [0.0] * len(_LENGTHS)

    def chance(self, length: int) -> float:
        at = bisect_right(_LENGTHS, length) - 1
        prior = self._prior.chance(length) if self._prior else 0.5
        return (self._hits[at] + _PRIOR_TRIES * prior) / (self._tries[at] + _PRIOR_TRIES)

    def count(self, length: int, hit: bool) -> None:
        at = bisect_right(_LENGTHS, length) - 1
        self._hits[at] = self._kept * self._hits[at] + hit
        self._tries[at] = self._kept * self._tries[at] + 1
        if self._prior:
            self._prior.count(length, hit)


class NgramProposer:
    """Proposes draft tokens for one sequence."""

    def __init__(self, tokens: "array[int]", acceptance: AcceptanceRate) -> None:
        """`tokens` is the sequence's own array, which grows."""
        self._tokens = tokens
        self._acceptance = acceptance
        self._text = ""  # A character for each token seen, because `str.rfind` needs no index to be fast.
        self._source = 0
        self._length = 0
        """That many tokens before `_source` equal the last ones. 0: there is no match."""

    def follow(self) -> bool:
        """Catch up with the sequence's new tokens, and return whether there is a proposal."""
        new = self._tokens[len(self._text) :]
        for token in new:
            if not self._length:
                break
            hit = token == self._tokens[self._source]
            self._acceptance.count(self._length, hit)
            self._source += 1
            self._length = self._length + 1 if hit else 0
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        if not self._length:
            self._search()
        return bool(self._length)

    def chances(self) -> Iterator[float]:
        """Yield the probability that a whole draft of one token is accepted, then of two, and so on."""
        chance = 1.0
        for length in count(self._length):
            chance *= self._acceptance.chance(length)
            yield chance

    def draft(self, length: int) -> "array[int]":
        """A copy that runs into the sequence's end goes on repeating."""
        return array("i", islice(cycle(self._tokens[self._source : self._source + length]), length))

    def _search(self) -> None:
        """Find the longest match in one pass from the end. Of equally long ones, the latest wins."""
        text, wanted = self._text, _LENGTHS[0]
        end = len(text) - 1
        while wanted <= _LENGTHS[-1] and (found := text.rfind(text[-wanted:], 0, end)) >= 0:
            self._source = end = found + wanted
            self._length = wanted
            wanted += 1
