"""Throughput against each user's speed, with a curve per server. matplotlib is an extra, imported late."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from tercet.bench.request import UsageError
from tercet.bench.results import printable
from tercet.bench.summary import Summary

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
class Line:
    label: str
    points: Sequence[tuple[str, Summary]]
    """Each with the text to put beside it, from the lightest load to the heaviest."""


def check_chart(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--chart {path}: the name must end in {' or '.join(_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise UsageError(
            "--chart needs matplotlib, which Tercet's chart extra brings: pip install matplotlib"
        )


def draw_chart(path: Path, lines: Sequence[Line], title: str, levels: str) -> None:
    """`levels` says what the texts beside the points count."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 5 + 0.2 * len(lines)), dpi=150, layout="constrained")
        axes = figure.subplots()
        handles, labels, note = [], [], f"Beside each point: {levels}."
        for line, colour, marker in zip(lines, cycle(_COLOURS), cycle(_MARKERS)):
            points = [
                (it.tokens_per_second_per_user, it.tokens_per_second, text, it.failed or it.unfinished)
                for text, it in line.points
                if it.tokens_per_second_per_user
            ]
            handles += axes.plot([p[0] for p in points], [p[1] for p in points], color=colour, marker=marker)
            labels.append(printable(line.label) + ("" if points else ": no figures"))
            for x, y, text, flawed in points:
                axes.annotate(text, (x, y), (5, 5), textcoords="offset points", color=colour, fontsize=9)
                if flawed:
                    axes.plot(x, y, color=colour, marker=marker, markerfacecolor="white")
                    note = f"Beside each point: {levels}. Hollow: requests failed or were stopped."
        axes.set_xlim(0, max(axes.get_xlim()[1], 1) * 1.05)
        axes.set_ylim(0, max(axes.get_ylim()[1], 1) * 1.05)
        axes.set_xlabel("Tokens/s for each user (1 / TPOT)")
        axes.set_ylabel("Output tokens/s in all")
        axes.set_title(f"{printable(title)}\n{note}", loc="left", fontsize=10)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(handles, labels, loc="outside lower left", frameon=False)
        figure.savefig(path, metadata={"Date": None})
