"""Reads a CSV of measured runs for fit_planner.py.

Its columns are model, accelerator, weights, engine, devices, input, output, concurrency, ttft_ms and tpot_ms.
It may also have data_parallel, replicas, prefill_devices and prefill_replicas.
No rule for leaving a run out looks at its error.
"""

import csv
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tercet.plan import options
from tercet.plan.devices import device_of
from tercet.plan.efficiency import Efficiency
from tercet.plan.layout import CandidateLayout, RoleLayout
from tercet.plan.models import PlannedModel, load_model
from tercet.plan.presets import PRESETS
from tercet.plan.replica import Replica
from tercet.plan.steady import Load, steady_state
from tercet_core.resources.accelerator import builtin_accelerators

KINDS = ("dense", "experts", "split")
_FIGURES = ("input", "output", "concurrency", "ttft_ms", "tpot_ms")
_LINK = options.speed("--link", options.EXAMPLE_LINK)


@dataclass(frozen=True)
class Series:
    """The runs of one layout and engine. `seconds` has a row for each, with its TTFT and TPOT."""

    layout: CandidateLayout
    engine: str
    load: Load
    seconds: NDArray[np.float64]

    @property
    def kind(self) -> str:
        return KINDS[2 if self.layout.prefill else bool(self.layout.decode.replica.model.experts.layers)]

    @property
    def accelerator(self) -> str:
        return self.layout.decode.replica.device.name

    def predicted(self, constants: Efficiency) -> NDArray[np.float64]:
        roles = self.layout.roles.items()
        tuned = {name: replace(it, replica=replace(it.replica, constants=constants)) for name, it in roles}
        state = steady_state(CandidateLayout(**tuned), self.load, _LINK)
        return np.column_stack([state.ttft, state.tpot])


@dataclass
class MeasuredRuns:
    """A file's runs, sorted by what can be done with them."""

    usable: list[Series] = field(default_factory=list)
    doubtful: list[Series] = field(default_factory=list)
    """Unsplit runs on more than a node. In the published file their sizes are tensor times expert size."""
    repeats: int = 0
    """Lines that equal another in all but the model's name, which count once."""
    refused: int = 0
    """Runs that the planner finds no room for."""


def read_runs(file: Path) -> MeasuredRuns:
    with file.open(newline="", encoding="utf-8-sig") as text:
        lines = list(csv.DictReader(text))
    distinct = {tuple((it | {"model": ""}).values()): it for it in lines}.values()
    runs, by_settings = MeasuredRuns(repeats=len(lines) - len(distinct)), defaultdict(list)
    for line in distinct:
        figures = [float(line.pop(name)) for name in _FIGURES]
        by_settings[tuple(line.items())].append(figures)
    for settings, rows in by_settings.items():
        layout, table = _layout(stated := dict(settings)), np.array(rows)
        table = table[table[:, 0] + table[:, 1] <= layout.longest_request]
        runs.refused += len(rows) - len(table)
        series = Series(layout, stated["engine"], Load(*table.T[:3]), table[:, 3:] / 1000)
        doubtful = not layout.prefill and layout.decode.replica.nodes > 1
        (runs.doubtful if doubtful else runs.usable).extend([series] if len(table) else [])
    return runs


def _layout(line: dict[str, str]) -> CandidateLayout:
    model, device = _model(line["model"]), device_of(builtin_accelerators()[line["accelerator"]])
    weights = model.stored_as if line["weights"] in ("auto", "unstated") else line["weights"]
    replica = Replica.of(model.config, device, int(line["devices"]), weights, "auto", line["engine"])
    replica = replace(replica, data=int(line.get("data_parallel") or 1))
    decode = RoleLayout(replica, int(line.get("replicas") or 1))
    if not (count := int(line.get("prefill_devices") or 0)):
        return CandidateLayout(decode)
    reader = replace(replica, count=count, data=replica.groups_on(count))
    return CandidateLayout.split(RoleLayout(reader, int(line["prefill_replicas"])), decode)


@cache
def _model(given: str) -> PlannedModel:
    """A preset stands for the other checkpoints of its model, such as `nvidia/Qwen3-32B-NVFP4`."""
    name = f"{given.rpartition('/')[2].lower()}-"
    return load_model(next((it for it in PRESETS if name.startswith(f"{it}-")), given))
