"""Fits the planner's constants to measurements, and reports its errors. See docs/deploy/planning.md.

Usage: fit_planner.py FILE [--check]

FILE is a CSV: model, accelerator, devices, weights, engine, input, output, concurrency, ttft_ms, tpot_ms.
With --check, nothing is fitted, and it fails if the built-in constants miss TPOT on dense models by over 10%.
"""

import csv
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tercet.plan import efficiency
from tercet.plan.devices import device_of
from tercet.plan.efficiency import Efficiency, EngineFactors, for_engine
from tercet.plan.models import load_model
from tercet.plan.predict import predict
from tercet.plan.replica import Replica
from tercet_core.resources.accelerator import builtin_accelerators

TARGET = 0.10
_GUESSES = {
    "memory": 0.85,
    "compute": 0.6,
    "link": 0.7,
    "layer_seconds": 40e-6,
    "reduce_seconds": 5e-6,
    "sequence_seconds": 15e-6,
    "prompt_layer_seconds": 400e-6,
    "bunching": 0.05,
    "request_seconds": 0.04,
    "expert_layer_seconds": 20e-6,
    "expert_compute": 0.3,
}
_SHARES = ("memory", "compute", "link", "expert_compute")
_HIGHEST_SHARE = 0.92
_FOR_TTFT = ("bunching", "request_seconds")
_FOR_EXPERTS = ("expert_layer_seconds", "expert_compute")
_FOR_TPOT = tuple(name for name in _GUESSES if name not in _FOR_TTFT + _FOR_EXPERTS)
_TTFT, _TPOT = 0, 1
_PULL, _ENGINE_PULL = 0.2, 1.0
"""How hard a constant is held to its guess, and an engine's factor to 1, where one row has the weight 1."""


class MeasuredPoint(NamedTuple):
    """One line of the CSV: a replica, its load, and the measured TTFT and TPOT."""

    replica: Replica
    engine: str
    load: tuple[int, int, int]
    seconds: tuple[float, float]


@dataclass(frozen=True)
class EfficiencyFit:
    """The planner's constants, and each engine's factors on them."""

    constants: Efficiency
    engines: Mapping[str, EngineFactors]

    def ratios(self, rows: Sequence[MeasuredPoint]) -> NDArray[np.float64]:
        """Predicted over measured, for each row's TTFT and TPOT."""
        own = {
            it.engine: for_engine(self.constants, self.engines.get(it.engine, EngineFactors())) for it in rows
        }
        found = [predict(replace(it.replica, constants=own[it.engine]), *it.load) for it in rows]
        return np.asarray(np.divide([(it.ttft, it.tpot) for it in found], [it.seconds for it in rows]))


def read_rows(file: Path, *, engines: bool = True) -> list[MeasuredPoint]:
    rows = []
    with file.open(newline="", encoding="utf-8-sig") as lines:
        for it in csv.DictReader(lines):
            device, engine = (
                device_of(builtin_accelerators()[it["accelerator"]]),
                it["engine"] if engines else "",
            )
            model, weights = load_model(it["model"]).config, it["weights"].replace("unstated", "bf16")
            replica = Replica.of(model, device, int(it["devices"]), weights, "auto", engine)
            load = int(it["input"]), int(it["output"]), int(it["concurrency"])
            rows.append(
                MeasuredPoint(
                    replica, engine, load, (float(it["ttft_ms"]) / 1000, float(it["tpot_ms"]) / 1000)
                )
            )
    return rows


def refined(
    start: EfficiencyFit,
    rows: Sequence[MeasuredPoint],
    column: int,
    names: Sequence[str],
    engines: Sequence[str] = (),
) -> EfficiencyFit:
    """Least squares on logarithms, with a loss that lets outliers count little."""

    def moved(logs: NDArray[np.float64]) -> EfficiencyFit:
        factors = np.exp(logs).tolist()
        constants = {name: _GUESSES[name] * factors.pop(0) for name in names}
        own = {name: EngineFactors(factors.pop(0), factors.pop(0)) for name in engines}
        return EfficiencyFit(replace(start.constants, **constants), {**start.engines, **own})

    pull = np.array([_PULL] * len(names) + [_ENGINE_PULL] * 2 * len(engines))
    highest = [np.log(_HIGHEST_SHARE / _GUESSES[name]) if name in _SHARES else np.inf for name in names]
    solved = least_squares(
        lambda logs: np.concatenate([np.log(moved(logs).ratios(rows)[:, column]), pull * logs]),
        np.zeros(len(pull)),
        bounds=(-np.inf, highest + [np.inf] * 2 * len(engines)),
        loss="soft_l1",
        f_scale=0.1,
    )
    return moved(solved.x)


def fit_dense(rows: Sequence[MeasuredPoint]) -> EfficiencyFit:
    """The defaults come first, so that they suit an engine that is not known."""
    fit = refined(EfficiencyFit(Efficiency(**_GUESSES), {}), rows, _TPOT, _FOR_TPOT)
    fit = refined(fit, rows, _TPOT, (), sorted({it.engine for it in rows}))
    return refined(fit, rows, _TTFT, _FOR_TTFT)


def report(label: str, fit: EfficiencyFit, rows: Sequence[MeasuredPoint]) -> float:
    (ttft, tpot), (ttft_90, tpot_90) = np.percentile(abs(fit.ratios(rows) - 1), [50, 90], axis=0)
    print(f"| {label} | {len(rows)} | {tpot:.1%} | {tpot_90:.1%} | {ttft:.0%} | {ttft_90:.0%} |")
    return float(tpot)


def split(rows: Sequence[MeasuredPoint]) -> tuple[list[MeasuredPoint], list[MeasuredPoint]]:
    """The rows of dense models, and the rows of mixture-of-experts models."""
    dense = [it for it in rows if not it.replica.model.experts.layers]
    return dense, [it for it in rows if it.replica.model.experts.layers]


def main(file: Path, check: bool) -> int:
    dense, sparse = split(read_rows(file))
    built_in = EfficiencyFit(efficiency.DEFAULT, efficiency.ENGINES)
    print("| Rows | Count | TPOT, median | TPOT, p90 | TTFT, median | TTFT, p90 |\n|---|---|---|---|---|---|")
    error = report("Dense", built_in, dense)
    report("Dense, with no engine named", built_in, split(read_rows(file, engines=False))[0])
    report("With experts", built_in, sparse)
    if check:
        return int(error > TARGET)
    for name in sorted({it.replica.device.name for it in dense}):
        own = [it for it in dense if it.replica.device.name == name]
        report(f"Dense, on {name}", built_in, own)
        report(
            f"Dense, fitted on {name} and tested on the rest",
            fit_dense(own),
            [it for it in dense if it not in own],
        )
    fit = fit_dense(dense)
    fit = refined(fit, sparse, _TPOT, _FOR_EXPERTS, sorted({it.engine for it in sparse} - fit.engines.keys()))
    print(*(f"{name} = {value:.3g}" for name, value in asdict(fit.constants).items()), sep="\n")
    print(*(f"{name}: {it.kernels:.2f}, {it.overheads:.2f}" for name, it in fit.engines.items()), sep="\n")
    return 0


if __name__ == "__main__":
    if sys.argv[2:] not in ([], ["--check"]) or len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), "--check" in sys.argv))
