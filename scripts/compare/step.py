"""Steps of the fused back end with no server around them.

As a row, it sets the rate at which a step reads weights and KV beside the best rate of a loop that only
reads. As a program, it times steps of any size, for tuning:

    PYTHONPATH=scripts python -m compare.step MODEL --rows 1 8 32 --depth 2048 --prefill 0
"""

import argparse
import random
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from compare.bandwidth import BandwidthProbe
from compare.measurement import TERCET, Measurement, Target, against_best
from compare.rounds import interleave
from compare.run import BenchRun
from tercet_core.errors import TercetError
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings
from tercet_core.shape import ModelShape
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import BackendConfig, Row
from tercet_workers.backends.fused.loading import load

GIGA = 1e9


class StepCase(NamedTuple):
    """The size of a batch, and how many steps to run on it."""

    rows: int
    depth: int
    """Tokens already in each row."""
    steps: int
    tokens_per_step: int = 1

    @property
    def length(self) -> int:
        return self.depth + self.steps * self.tokens_per_step

    @property
    def pages_per_row(self) -> int:
        return -(-self.length // PAGE_TOKENS)


class StepTimer:
    """Times steps of the fused back end. Each row has its own pages, copied from a computed page."""

    def __init__(self, folder: Path, cases: Sequence[StepCase], threads: int, weights: str = "bf16") -> None:
        self.shape = shape = read_shape(folder)
        pages = max(case.rows * case.pages_per_row for case in cases)
        files = sorted(folder.glob("*.safetensors"))
        config = BackendConfig(files, shape, shape.max_context, pages, threads, weight_format=weights)
        self.backend = load(config)
        self._tokens = array("i", random.Random(0).choices(range(shape.vocabulary_size), k=shape.max_context))
        self.backend.run([Row(self._tokens, 0, PAGE_TOKENS, [0], 1)])
        filler = self.backend.export_page(0)
        for page in range(1, pages):
            self.backend.import_page(page, filler)

    def seconds(self, case: StepCase, samples: int = 1) -> float:
        """For all the steps of the case."""
        size, count = case.pages_per_row, case.tokens_per_step
        tables = [array("i", range(row * size, (row + 1) * size)) for row in range(case.rows)]
        # Rows with the same tokens would choose the same experts.
        rows = [(self._tokens[row:] + self._tokens[:row], pages) for row, pages in enumerate(tables)]
        began = time.perf_counter()
        for start in range(case.depth, case.length, count):
            self.backend.run([Row(tokens, start, start + count, pages, samples) for tokens, pages in rows])
        return time.perf_counter() - began


def bytes_read(shape: ModelShape, case: StepCase) -> int:
    """By steps of one token a row, in bf16. An embedding that is not the output matrix is only looked up.

    Rows are taken to choose their experts at random, which is exact for one row.
    """
    unread = 0 if shape.tied_embeddings else shape.vocabulary_size * shape.hidden_size
    for experts in filter(None, map(shape.experts_of, range(shape.layers))):
        idle = experts.count * (1 - experts.chosen / experts.count) ** case.rows
        unread += round(idle * 3 * experts.size * shape.hidden_size)
    positions = case.rows * sum(range(case.depth + 1, case.length + 1))
    return 2 * (case.steps * (shape.parameters - unread) + positions * shape.kv_values_per_token)


def measure(run: BenchRun) -> Iterator[Measurement]:
    """Turns are short and many, since neighbours change the bandwidth from one second to the next."""
    steps = 1 if run.quick else 8
    deep = min(2048, read_shape(run.folder).max_context - steps)
    cases = {
        "Decode, 1 stream: the step's memory bandwidth": (StepCase(1, 64, steps), Target(0.85)),
        f"The same at depth {deep:,}": (StepCase(1, deep, steps), None),
    }
    probe = BandwidthProbe(run.cores[:2], 32 << 20 if run.quick else 1 << 30)
    stepper = StepTimer(run.folder, [case for case, _ in cases.values()], threads=2)

    def step_rate(case: StepCase) -> float:
        return bytes_read(stepper.shape, case) / stepper.seconds(case)

    with closing(stepper.backend):
        patterns = probe.best_patterns(3, passes=1 if run.quick else 3)
        sides: dict[str, Callable[[], float]] = {str(it): partial(probe.rate, it) for it in patterns}
        sides |= {work: partial(step_rate, case) for work, (case, _) in cases.items()}
        rounds = interleave(sides, run.rounds(21))
    rates = {side: [rate / GIGA for rate in figures] for side, figures in rounds.items()}
    probes = {side: figures for side, figures in rates.items() if side not in cases}
    for work, (case, target) in cases.items():
        details = {"bytes_per_step": bytes_read(stepper.shape, case) // steps, "depth": case.depth}
        yield against_best(work, "GB/s", {TERCET: rates[work], **probes}, target, details=details)


def main() -> None:
    options = _parser().parse_args()
    cases = {
        f"decode x{rows}": (
            StepCase(rows, options.depth, options.steps, options.positions),
            options.positions,
        )
        for rows in options.rows
    }
    if options.prefill:
        chunks = -(-options.prefill // options.chunk)
        case = StepCase(1, 0, chunks, options.prefill // chunks)
        cases[f"prefill {case.length}"] = case, 1
    if not cases:
        raise ValueError("there is nothing to time")
    folder = fetch_model(ModelSettings(name="model", source=options.model), weights=True)
    stepper = StepTimer(folder, [case for case, _ in cases.values()], options.threads, options.weights)
    print(f"{stepper.backend.description}; median of {options.rounds}; decode at depth {options.depth}")
    for name, (case, samples) in cases.items():
        seconds = median(stepper.seconds(case, samples) for _ in range(options.rounds))
        rate = case.rows * (case.length - case.depth) / seconds
        print(f"{name:<14}{rate:>9.1f} tokens/s{1000 * seconds / case.steps:>10.2f} ms a step", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", help="a hub id or a folder")
    add("--threads", type=int, default=2)
    add("--weights", choices=("bf16", "int8"), default="bf16")
    add("--rows", type=int, nargs="*", default=[1, 8, 32], help="the decode batches to time")
    add("--depth", type=int, default=0, help="tokens already in each decoding row")
    add("--positions", type=int, default=1, help="of each row in a step; more than 1 is speculation")
    add("--steps", type=int, default=32, help="decode steps in a round")
    add("--prefill", type=int, default=512, help="the prompt's length; 0 skips it")
    add("--chunk", type=int, default=512, help="the most of the prompt in one step")
    add("--rounds", type=int, default=5)
    return parser


if __name__ == "__main__":
    try:
        main()
    except (TercetError, ValueError) as failure:
        raise SystemExit(f"error: {failure}") from None
