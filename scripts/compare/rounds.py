"""Times several sides in turns, since a machine's speed drifts by more than they may differ."""

from collections.abc import Callable, Mapping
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
