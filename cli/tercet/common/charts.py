"""The chart of total throughput against each user's speed. matplotlib is imported only to draw one."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from tercet.common.arguments import UsageError

_SUFFIXES = (".png", ".svg")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vP"
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def check_chart(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--chart {path}: the name must end in {' or '.join(_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise UsageError("a chart needs matplotlib, which Tercet's image leaves out; use `tercet` from pip")


@contextmanager
def speed_chart(path: Path, title: str, entries: int) -> Iterator[tuple[Any, list[tuple[Any, str]]]]:
    """Yields the axes and an empty legend with room for `entries`, then saves the chart."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_PLAIN_TEXT | {"svg.hashsalt": "tercet"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 5 + 0.2 * entries), dpi=150, layout="constrained")
        axes, legend = figure.subplots(), list[tuple[Any, str]]()
        yield axes, legend
        axes.set_xlim(0, max(axes.get_xlim()[1], 1) * 1.05)
        axes.set_ylim(0, max(axes.get_ylim()[1], 1) * 1.05)
        axes.set(xlabel="Tokens/s for each user (1 / TPOT)", ylabel="Output tokens/s in all")
        axes.set_title(title, loc="left", fontsize=10)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(*zip(*legend, strict=True), loc="outside lower left", frameon=False, fontsize=8)
        figure.savefig(path, metadata={"Date": None})


def styles() -> Iterator[tuple[str, str]]:
    """A colour and a marker for each curve."""
    return zip(cycle(_COLOURS), cycle(_MARKERS))
