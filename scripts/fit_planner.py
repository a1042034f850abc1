"""Fits the planner's constants to measured runs, and reports its errors. See docs/deploy/planning.md."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from measured_runs import KINDS, Series, read_runs
from tercet.plan import efficiency
from tercet.plan.efficiency import Efficiency, EngineFactors, for_engine

TARGETS = dict(zip(KINDS, (0.10, 0.15, 0.20), strict=True))
"""For the median error in TPOT."""
_FOR_TPOT = {
    "memory": 0.85,
    "compute": 0.6,
    "link": 0.7,
    "layer_seconds": 40e-6,
    "expert_layer_seconds": 20e-6,
    "activation_passes": 10,
    "reduce_seconds": 5e-6,
    "network_seconds": 15e-6,
    "dispatch_seconds": 30e-6,
    "sequence_seconds": 15e-6,
    "prompt_layer_seconds": 400e-6,
}
_FOR_TTFT = {"bunching": 0.05, "request_seconds": 0.04}
"""The first guesses. A constant that the runs say nothing about stays at its guess."""
_SHARES = ("memory", "compute", "link")
_HIGHEST_SHARE = 0.92
_TTFT, _TPOT = 0, 1
_PULL, _ENGINE_PULL = 0.2, 1.0
"""How hard a constant is held to its guess, and an engine's factor to 1, where one run has the weight 1."""


@dataclass(frozen=True)
class EfficiencyFit:
    """The planner's constants, and each engine's factor on them."""

    constants: Efficiency
    engines: Mapping[str, EngineFactors]

    def ratios(self, runs: Sequence[Series]) -> NDArray[np.float64]:
        """Predicted over measured, for each run's TTFT and TPOT."""
        own = (for_engine(self.constants, self.engines.get(it.engine, EngineFactors())) for it in runs)
        return np.concatenate([it.predicted(each) / it.seconds for it, each in zip(runs, own, strict=True)])


def refined(
    start: EfficiencyFit,
    runs: Sequence[Series],
    column: int,
    guesses: Mapping[str, float],
    engines: Sequence[str],
) -> EfficiencyFit:
    """Least squares on logarithms, with a loss that lets outliers count little."""

    def moved(logs: NDArray[np.float64]) -> EfficiencyFit:
        factors = np.exp(logs).tolist()
        constants = {name: guess * factors.pop(0) for name, guess in guesses.items()}
        own = {name: EngineFactors(factors.pop(0)) for name in engines}
        return EfficiencyFit(replace(start.constants, **constants), {**start.engines, **own})

    pull = np.array([_PULL] * len(guesses) + [_ENGINE_PULL] * len(engines))
    highest = [np.log(_HIGHEST_SHARE / it) if name in _SHARES else np.inf for name, it in guesses.items()]
    solved = least_squares(
        lambda logs: np.concatenate([np.log(moved(logs).ratios(runs)[:, column]), pull * logs]),
        np.zeros(len(pull)),
        bounds=(-np.inf, highest + [np.inf] * len(engines)),
        loss="soft_l1",
        f_scale=0.1,
        ftol=1e-3,
    )
    return moved(solved.x)


def fitted(runs: Sequence[Series]) -> EfficiencyFit:
    """Starts from the guesses, so that it owes nothing to other runs."""
    fit = EfficiencyFit(Efficiency(**_FOR_TPOT, **_FOR_TTFT), {})
    fit = refined(fit, runs, _TPOT, _FOR_TPOT, sorted({it.engine for it in runs}))
    # The same predictions, with the defaults in the middle so that they suit an engine that is not known.
    middle = geometric_mean(it.overheads for it in fit.engines.values())
    engines = {name: EngineFactors(it.overheads / middle) for name, it in fit.engines.items()}
    fit = EfficiencyFit(for_engine(fit.constants, EngineFactors(middle)), engines)
    return refined(fit, runs, _TTFT, _FOR_TTFT, ())


def report(label: str, fit: EfficiencyFit, runs: Sequence[Series]) -> set[str]:
    """Prints a line for each kind of run, and returns the kinds that meet their targets."""
    met = set()
    for kind, target in TARGETS.items():
        if own := [it for it in runs if it.kind == kind]:
            errors = abs(fit.ratios(own) - 1)
            (ttft, tpot), (ttft_90, tpot_90) = np.percentile(errors, [50, 90], axis=0)
            figures = f"{tpot:.1%} / {tpot_90:.0%} | {ttft:.0%} / {ttft_90:.0%}"
            print(f"| {label} | {kind} | {len(errors)} | {figures} |")
            met |= {kind} if tpot <= target else set()
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a CSV with the columns that measured_runs.py lists")
    check = "fit nothing, and fail if a run is refused or these kinds (default: dense) miss their targets"
    parser.add_argument("--check", nargs="*", choices=KINDS, help=check)
    arguments = parser.parse_args()
    runs, built_in = read_runs(arguments.file), EfficiencyFit(efficiency.DEFAULT, efficiency.ENGINES)
    doubtful = sum(len(it.seconds) for it in runs.doubtful)
    print(f"{runs.refused} runs are refused, {runs.repeats} are repeats, and {doubtful} are of doubtful size")
    print("| Constants | Runs | Count | TPOT, median / p90 | TTFT, median / p90 |\n|---|---|---|---|---|")
    met = report("Built in", built_in, runs.usable)
    if arguments.check is not None:
        return int(runs.refused > 0 or not met.issuperset(arguments.check or ["dense"]))
    report("Built in, with no engine's factor", replace(built_in, engines={}), runs.usable)
    report("Built in, on the runs of doubtful size", built_in, runs.doubtful)
    for name in sorted(devices := {it.accelerator for it in runs.usable}) * (len(devices) > 1):
        fit = fitted([it for it in runs.usable if it.accelerator == name])
        report(
            f"Fitted on {name}, tested on the rest", fit, [it for it in runs.usable if it.accelerator != name]
        )
    fit = fitted(runs.usable)
    print(*(f"{name} = {value:.3g}" for name, value in asdict(fit.constants).items()), sep="\n")
    print(*(f"{name}: {it.overheads:.2f}" for name, it in fit.engines.items()), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
