"""Runs the torch back end by a random schedule, and compares it with one pass through the plain operators.

As a program it does so with the Triton kernels, whose interpreter must be chosen before Triton is imported.
"""

import random
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tercet_core.models.engine_shape import read_shape
from tercet_proto.encodings import decode
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Row, Sampling
from tercet_workers.backends.torch.loading import TorchTarget, assemble
from workers.backends.harness import (
    WHOLE_VOCABULARY,
    by_token,
    configure,
    open_backend,
    pages_for,
    random_tokens,
)

PAGES = 24
EVERYTHING = Sampling(top_logprobs=WHOLE_VOCABULARY)
TOLERANCE = {"bf16": 0.05, "f16": 0.02, "f32": 0.001}


class Recorder:
    """A graph keeps the tensors that it was recorded with, and so does the step that this keeps."""

    replayed = 0

    def __call__(self, step):
        def replay():
            self.replayed += 1
            return step()

        return replay


def dirty_backend(folder, operators, kv_format, recorder):
    """Its pages start as NaNs, so that reading a position not yet written would show."""
    target = TorchTarget("test", torch.device("cpu"), torch.float32, operators, 1024, recorder)
    backend = assemble(configure(folder, pages=PAGES, kv_format=kv_format), target)
    for page in range(PAGES):
        backend.import_page(page, b"\xff" * len(backend.export_page(page)))
    return backend


def check_schedule(folder, operators, kv_format, schedule, seed=0):
    """Each step of `schedule` has how many tokens each sequence runs. Returns how many were replayed."""
    rng, recorder, tolerance = random.Random(seed), Recorder(), TOLERANCE[kv_format]
    backend = dirty_backend(folder, operators, kv_format, recorder)
    plain = open_backend(folder, "torch", pages=PAGES, kv_format=kv_format)
    free, rows, expected = rng.sample(range(PAGES), PAGES), [], []
    for length in map(sum, zip(*schedule, strict=True)):
        pages = [free.pop() for _ in range(pages_for(length))]
        rows.append(Row(random_tokens(folder, length, rng.random()), 0, 0, pages, 0, EVERYTHING))
        expected += plain.run([replace(rows[-1], end=length, samples=length)])

    for counts in schedule:
        running = [index for index, count in enumerate(counts) if count]
        for index in running:
            row, count = rows[index], counts[index]
            rows[index] = replace(
                row, start=row.end, end=row.end + count, samples=rng.randint(1, min(count, 3))
            )
        step = [rows[index] for index in running]
        results = backend.run(step)
        for index, row, samples in zip(running, step, results, strict=True):
            wanted = expected[index][row.end - row.samples : row.end]
            np.testing.assert_allclose([*map(by_token, samples)], [*map(by_token, wanted)], atol=tolerance)

    for page in (page for row in rows for page in row.pages[: row.end // PAGE_TOKENS]):
        ours, theirs = (decode(each.export_page(page), kv_format) for each in (backend, plain))
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
    assert all(set(backend.export_page(page)) == {0xFF} for page in free)
    return recorder.replayed


if __name__ == "__main__":
    from tercet_workers.backends.torch.cache import DTYPES
    from tercet_workers.backends.torch.triton_operators import TritonOperators

    # Several tiles and splits, a chunk that starts within a block, a mixed step, and a padded replay.
    SCHEDULE = [(37, 2, 0), (3, 1, 1), (1, 1, 1)]
    for folder, kv_format in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        # The least shared memory of any GPU, so that wide heads get smaller tiles.
        operators = partial(TritonOperators, kv_dtype=DTYPES[kv_format], shared_bytes=99 << 10)
        replayed = check_schedule(Path(folder), operators, kv_format, SCHEDULE)
        assert replayed == (0 if read_shape(Path(folder)).experts else 1)
