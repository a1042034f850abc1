"""Throughput against each user's speed, with a curve per server. matplotlib is imported late."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from tercet.bench.summary import BenchSummary
from tercet.common.arguments import UsageError
from tercet_core.runtime.logs import printable

_SUFFIXES = (".png", ".svg")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vP"
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tercet",
}


@dataclass(frozen=True)
class ChartLine:
    label: str
    points: Sequence[tuple[str, BenchSummary]]
    """Each with the text to put beside it, from the lightest load to the heaviest."""


def check_chart(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--chart {path}: the name must end in {' or '.join(_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise UsageError("a chart needs matplotlib, which Tercet's image leaves out; use `tercet` from pip")


def draw_chart(path: Path, lines: Sequence[ChartLine], title: str, levels: str) -> None:
    """`levels` says what the texts beside the points count."""
    drawn = [[(text, it) for text, it in line.points if it.tokens_per_second_per_user] for line in lines]
    flawed = any(it.failed or it.unfinished for points in drawn for _, it in points)
    note = f"Beside each point: {levels}." + " Hollow: requests failed or were stopped." * flawed
    with speed_chart(path, f"{printable(title)}\n{note}", len(lines)) as (axes, legend):
        for line, points, (colour, marker) in zip(lines, drawn, styles(), strict=False):
            places = [(it.tokens_per_second_per_user, it.tokens_per_second) for _, it in points]
            (curve,) = axes.plot([x for x, _ in places], [y for _, y in places], color=colour, marker=marker)
            legend.append((curve, printable(line.label) + ("" if points else ": no figures")))
            for place, (text, it) in zip(places, points, strict=True):
                axes.annotate(text, place, (5, 5), textcoords="offset points", color=colour, fontsize=9)
                if it.failed or it.unfinished:
                    axes.plot(*place, color=colour, marker=marker, markerfacecolor="white")


@contextmanager
def speed_chart(path: Path, title: str, entries: int) -> Iterator[tuple[Any, list[tuple[Any, str]]]]:
    """The axes to draw on, and the legend to add that many entries to."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 5 + 0.2 * entries), dpi=150, layout="constrained")
        axes, legend = figure.subplots(), list[tuple[Any, str]]()
        yield axes, legend
        axes.set_xlim(0, max(axes.get_xlim()[1], 1) * 1.05)
        axes.set_ylim(0, max(axes.get_ylim()[1], 1) * 1.05)
        axes.set_xlabel("Tokens/s for each user (1 / TPOT)")
        axes.set_ylabel("Output tokens/s in all")
        axes.set_title(title, loc="left", fontsize=10)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(*zip(*legend, strict=True), loc="outside lower left", frameon=False, fontsize=8)
        figure.savefig(path, metadata={"Date": None})


def styles() -> Iterator[tuple[str, str]]:
    """A colour and a marker for each curve."""
    return zip(cycle(_COLOURS), cycle(_MARKERS))
