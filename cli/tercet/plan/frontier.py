"""Draws each layout's throughput against per-user speed as the batch grows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tercet.common.charts import speed_chart, styles
from tercet.common.slo import LatencySlo
from tercet.plan.layout import KvStorage
from tercet.plan.prefix_reuse import Floats
from tercet.plan.search import LayoutResult
from tercet.plan.traffic import SimulatedTraffic


def frontier(found: LayoutResult, traffic: SimulatedTraffic, storage: KvStorage) -> tuple[Floats, Floats]:
    """The steady-state curve, for requests of the mean lengths and with the simulation's cache hits."""
    decode, prefill = found.layout.decode, found.layout.prefill
    prompt, output, replica = traffic.prompts.mean(), traffic.outputs.mean(), decode.replica
    cached, context = prompt * sum(found.outcome.hits), prompt + output / 2
    rows = np.geomspace(1, max(min(decode.batch, replica.kv_tokens / context), 1), 40)
    tpot = replica.step(rows, rows * context).seconds
    if not prefill:
        tpot += (rows - 1) * replica.prompt_delay(prompt - cached, cached) / output
        return 1 / tpot, decode.replicas * rows / tpot
    sending = prompt * replica.token_bytes / storage.link
    fed = prefill.replicas * output / max(prefill.replica.prompt_work(prompt - cached, cached), sending)
    return 1 / tpot, np.minimum(decode.replicas * rows / tpot, fed)


def draw_frontiers(
    path: Path,
    labelled: Sequence[tuple[str, LayoutResult]],
    traffic: SimulatedTraffic,
    slo: LatencySlo,
    storage: KvStorage,
    title: str,
) -> None:
    with speed_chart(path, title, len(labelled) + 1) as (axes, legend):
        for (label, found), (colour, marker) in zip(labelled, styles(), strict=False):
            dashes = "--" if found.layout.from_vendor_figures else "-"
            points = frontier(found, traffic, storage)
            (curve,) = axes.plot(*points, dashes, color=colour, marker=marker, markevery=0.2, markersize=4)
            legend.append((curve, label))
        speed, needed = 1 / slo.tpot, traffic.tokens_per_second
        right, top = max(axes.get_xlim()[1], 1.5 * speed), max(axes.get_ylim()[1], 1.5 * needed)
        axes.set(xlim=(0, right), ylim=(0, top))
        region = axes.fill_between(
            [speed, 2 * right], needed, 2 * top, color="#009E73", alpha=0.12, linewidth=0
        )
        legend.append(
            (region, f"The SLO: {speed:,.0f} tokens/s for each user, and the traffic's {needed:,.0f} in all")
        )
