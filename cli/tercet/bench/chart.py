"""Draws the results of `tercet bench`, with one curve for each server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tercet.bench.summary import BenchSummary
from tercet.common.charts import speed_chart, styles
from tercet_core.runtime.logs import printable


@dataclass(frozen=True)
class ChartLine:
    """One server's curve on the chart."""

    label: str
    points: Sequence[tuple[str, BenchSummary]]
    """Each point's label and figures, from the lightest load to the heaviest."""


def draw_chart(path: Path, lines: Sequence[ChartLine], title: str, levels: str) -> None:
    """`levels` is the unit of the points' labels, such as users."""
    drawn = [[(text, it) for text, it in line.points if it.tokens_per_second_per_user] for line in lines]
    incomplete = any(it.failed or it.unfinished for points in drawn for _, it in points)
    note = f"Beside each point: {levels}." + " Hollow: requests failed or were stopped." * incomplete
    with speed_chart(path, f"{printable(title)}\n{note}", len(lines)) as (axes, legend):
        for line, points, (colour, marker) in zip(lines, drawn, styles(), strict=False):
            places = [(it.tokens_per_second_per_user, it.tokens_per_second) for _, it in points]
            (curve,) = axes.plot([x for x, _ in places], [y for _, y in places], color=colour, marker=marker)
            legend.append((curve, printable(line.label) + ("" if points else ": no figures")))
            for place, (text, it) in zip(places, points, strict=True):
                axes.annotate(text, place, (5, 5), textcoords="offset points", color=colour, fontsize=9)
                if it.failed or it.unfinished:
                    axes.plot(*place, color=colour, marker=marker, markerfacecolor="white")
