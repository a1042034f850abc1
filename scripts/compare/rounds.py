"""Times several sides in turns, since a machine's speed drifts by more than they may differ."""

from collections.abc import Callable, Mapping
from statistics import median
from typing import TypeVar

T = TypeVar("T")


def interleave(
    sides: Mapping[str, Callable[[], T]], rounds: int, *, warm_up: bool = True
) -> dict[str, list[T]]:
    """Each side's result in each round. Another side goes first each time."""
    names = list(sides)
    for name in names if warm_up else ():
        sides[name]()
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(sides[name]())
    return results


def race(
    sides: Mapping[str, Callable[[], float]], rounds: int, ours: str
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """As `interleave`, for figures where more is better, but a peer that is far behind another drops out.

    Returns the rounds of those that stayed, and of those that did not.
    """
    results: dict[str, list[float]] = {name: [] for name in sides}
    names = list(sides)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(sides[name]())
        if number + 1 < rounds:
            peers = {name: results[name] for name in names if name != ours}
            names = [name for name in names if name not in far_behind(peers)]
    stayed = {name: results.pop(name) for name in names}
    return stayed, results


def far_behind(peers: Mapping[str, list[float]]) -> set[str]:
    """The peers whose best round is well below the leader's median. After one round the margin is wider."""
    if not peers:
        return set()
    leader = max(map(median, peers.values()))
    return {name for name, it in peers.items() if max(it) < leader * (0.65 if len(it) == 1 else 0.9)}
