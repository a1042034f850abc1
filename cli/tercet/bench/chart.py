"""Throughput against each user's speed, with a curve per server. matplotlib is imported late."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tercet.bench.summary import BenchSummary
from tercet.common.charts import speed_chart, styles
from tercet_core.runtime.logs import printable


@dataclass(frozen=True)
class ChartLine:
    label: str
    points: Sequence[tuple[str, BenchSummary]]
    """Each with the text to put beside it, from the lightest load to the heaviest."""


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
