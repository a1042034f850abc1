"""Predicts how long a step will take, from the steps that have run.

A step's time is a sum of terms: a fixed part, its tokens, its samples and its attention. A token's price
depends on how many the step has: the first few are nearly free while the weights are read, and hardware
differs in how many. A Kalman filter tracks the logarithms of the prices. It expects them to move together, so
a busy neighbour changes their level within a few steps and leaves their ratios alone.
"""

import math
from collections.abc import Collection
from operator import mul
from typing import NamedTuple

from tercet_workers.backends.base import Row

_BANDS = ((1, 1), (2, 2), (4, 4), (8, 8), (16, 48), (64, math.inf))
"""After how many tokens each price begins, and to how many it applies."""
_INITIAL_PRICES = (1.0, 0.05, 0.02, 5e-5, 2e-5, *[0.1] * len(_BANDS))
"""The prices before anything is measured, in steps of one token and in the order of `_amounts`."""
_INITIAL_COVARIANCE = [
    [(row == column) * 0.7 + (min(row, column) >= 2) * 0.7 for column in range(len(_INITIAL_PRICES))]
    for row in range(len(_INITIAL_PRICES))
]
"""The covariance of the initial prices' errors. All but the first two share the speed of arithmetic."""
_NOISE = 0.15**2
_DRIFT = 0.03**2
_FORGETTING = 0.001
_LEAST_SHARE = 0.001
_MAX_UNUSED_STEPS = 4000
"""A price is frozen after this many steps below `_LEAST_SHARE`. No measurement corrects it, so it would drift
with the others without bound, and work that looks expensive is never tried again."""


class StepWork(NamedTuple):
    """What a step's time depends on."""

    tokens: int = 0
    samples: int = 0
    read: int = 0
    """Positions whose KV is read."""
    attended: int = 0
    """Pairs of a token and a position that it attends to."""
    ragged: bool = False
    """Some row is more than a stream's next token, so a back end may take a slower path."""

    @classmethod
    def of(cls, rows: Collection[Row]) -> "StepWork":
        tokens = samples = read = attended = 0
        for row in rows:
            count = row.end - row.start
            tokens += count
            samples += row.samples
            read += row.end
            attended += count * (row.end - count // 2)
        return cls(tokens, samples, read, attended, not tokens == samples == len(rows))

    @classmethod
    def streams(cls, count: int, positions: int) -> "StepWork":
        """The next token of sequences with that many positions in all."""
        return cls(count, count, positions, positions)

    def with_prompt(self, start: int, count: int, scores: int = 0) -> "StepWork":
        end = start + count
        attended = self.attended + count * (end - count // 2)
        return StepWork(self.tokens + count, self.samples + scores, self.read + end, attended, True)

    def with_stream(self, length: int) -> "StepWork":
        tokens, samples, read, attended, ragged = self
        return StepWork(tokens + 1, samples + 1, read + length, attended + length, ragged)

    def with_draft_token(self, position: int) -> "StepWork":
        return StepWork(self.tokens + 1, self.samples + 1, self.read, self.attended + position, True)


class StepCost:
    """The cost model of one model's steps. One thread may predict while another learns."""

    def __init__(self, token_seconds: float) -> None:
        """`token_seconds` is a rough time for a step of one token."""
        self._prices = [share * token_seconds for share in _INITIAL_PRICES]
        self._covariance = [[entry + 1 for entry in row] for row in _INITIAL_COVARIANCE]
        self._unused_steps = [0] * len(_INITIAL_PRICES)

    def seconds(self, work: StepWork) -> float:
        total: float = sum(map(mul, self._prices, _amounts(work)))
        return total

    def learn(self, work: StepWork, seconds: float) -> None:
        terms = list(map(mul, self._prices, _amounts(work)))
        expected = sum(terms)
        shares = [term / expected for term in terms]
        error = min(seconds / expected - 1, 1)  # One stall says little about the next step.
        spread = [sum(map(mul, row, shares)) for row in self._covariance]
        variance = sum(map(mul, spread, shares)) + _NOISE
        gains = [part / variance for part in spread]
        self._unused_steps = [
            steps + 1 if share < _LEAST_SHARE else 0
            for steps, share in zip(self._unused_steps, shares, strict=True)
        ]
        self._prices = [
            price * math.exp(min(gain * error, 1)) if steps < _MAX_UNUSED_STEPS else price
            for price, gain, steps in zip(self._prices, gains, self._unused_steps, strict=True)
        ]
        kept = 1 - _FORGETTING
        self._covariance = [
            [
                kept * (entry - gain * part) + _FORGETTING * initial + _DRIFT
                for entry, part, initial in zip(row, spread, initials, strict=True)
            ]
            for row, gain, initials in zip(self._covariance, gains, _INITIAL_COVARIANCE, strict=True)
        ]


def _amounts(work: StepWork) -> list[float]:
    tokens, samples, read, attended, ragged = work
    bands = [min(tokens - after, width) if tokens > after else 0 for after, width in _BANDS]
    return [1, ragged, samples, read, attended, *bands]
