"""Weighs a sequence's length for a model whose layers do not all hold or read every token."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

Amount = Any
"""A number, or an array of them."""


class WindowedCost:
    """A cost for each token, such as bytes, of which some layers pay only for the tokens in their window."""

    def __init__(self, layers: Iterable[tuple[int | None, float]]) -> None:
        """Takes each layer's window, or None, and its cost for one token."""
        costs: defaultdict[float, float] = defaultdict(float)
        for window, cost in layers:
            costs[window or math.inf] += cost
        self.per_token: float = sum(costs.values())
        """For a token that is in every layer's window."""
        self._costs = sorted((window, cost) for window, cost in costs.items() if cost)

    def of(self, tokens: Amount) -> Amount:
        return sum(cost * np.minimum(tokens, window) for window, cost in self._costs)

    def of_prompt(self, new: Amount, cached: Amount) -> Amount:
        """The sum of `of` over the positions of `new` tokens that follow `cached` ones."""
        total = 0.0
        for window, cost in self._costs:
            growing = np.clip(window - cached, 0, new)
            total += cost * (
                growing * (cached + growing / 2) + (new - growing) * np.minimum(cached + new, window)
            )
        return total

    def most_tokens(self, budget: float) -> float:
        """The longest sequence within the budget. It is infinite if every layer's window fits."""
        rate = self.per_token
        for window, cost in self._costs:
            if budget < rate * window:
                return budget / rate
            budget, rate = budget - cost * window, rate - cost
        return math.inf
