"""Compares Tercet's figure with its best peer's, and checks the result against a target. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, Literal

TERCET = "Tercet"


@dataclass(frozen=True)
class Target:
    """The target that a measurement's value, or its ratio to the peer, should meet."""

    bound: float
    of: Literal["ratio", "value"] = "ratio"
    at_most: bool = False

    def is_met(self, figure: float) -> bool:
        return figure <= self.bound if self.at_most else figure >= self.bound

    def __str__(self) -> str:
        return f"{'≤' if self.at_most else '≥'} {self.bound:g}{'×' if self.of == 'ratio' else ''}"


def at_most(bound: float) -> Target:
    """An upper limit on Tercet's own figure."""
    return Target(bound, "value", at_most=True)


@dataclass(frozen=True)
class Measurement:
    """One line of the table: Tercet's figure, the best peer's, and their ratio."""

    work: str
    unit: str
    value: float
    """Tercet's."""
    target: Target | None = None
    peer: str | None = None
    """Its name and the settings that did best."""
    peer_value: float | None = None
    ratio: float | None = None
    rounds: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Every side's figure in every round, the losing settings' too."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Anything else for the JSON."""

    @property
    def met(self) -> bool | None:
        """None if there is no target, or no peer to judge it by."""
        figure = self.value if self.target and self.target.of == "value" else self.ratio
        return None if self.target is None or figure is None else self.target.is_met(figure)


def against_best(
    work: str,
    unit: str,
    rounds: Mapping[str, Sequence[float]],
    target: Target | None = None,
    *,
    ours: str = TERCET,
    lower_is_better: bool = False,
    details: Mapping[str, Any] | None = None,
) -> Measurement:
    """Compares `ours` with whichever other side of `rounds` comes out best against it.

    The ratio is the median of the rounds' ratios, and is above 1 where Tercet is the better.
    """

    def ratio(side: str) -> float:
        pairs = zip(rounds[ours], rounds[side], strict=True)
        return median(_divide(b, a) if lower_is_better else _divide(a, b) for a, b in pairs)

    peer = min((side for side in rounds if side != ours), key=ratio, default=None)
    alone = Measurement(work, unit, median(rounds[ours]), target, rounds=rounds, details=details or {})
    return replace(alone, peer=peer, peer_value=median(rounds[peer]), ratio=ratio(peer)) if peer else alone


def _divide(above: float, below: float) -> float:
    return above / below if below else float("inf") if above else 1.0
