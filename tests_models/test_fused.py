"""The fused back end against transformers, on real weights. docs/deploy/models.md states the tolerances."""

import functools
from contextlib import closing

import numpy as np
import pytest
from tests_models.real_models import real_case, reference_logprobs

from tercet_workers.backends.base import Row, Sampling
from tercet_workers.backends.fused import _native
from workers.backends.harness import logprobs_throughout, open_backend, pages_for
from workers.backends.test_accuracy import REAL_INT8_TOLERANCE, REAL_TOLERANCE, assert_close

TOLERANCES = {"bf16": REAL_TOLERANCE, "int8": REAL_INT8_TOLERANCE}
ROUTED_TOLERANCES = {"bf16": {"worst": 2, "divergence": 0.01}, "int8": {"worst": 3, "divergence": 0.1}}
"""For the few positions at which rounding decides between nearly tied experts."""
LEAST_SHARE = 0.85
"""Of the positions, which must be within the tolerance for dense models."""

pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())
each_format = pytest.mark.parametrize("weights", TOLERANCES)


def backend_for(name, isa, **settings):
    folder, tokens, *_ = real_case(name)
    return closing(open_backend(folder, isa, pages=pages_for(len(tokens)), context=len(tokens), **settings))


@functools.cache
def granite_throughout():
    folder, tokens, *_ = real_case("granite")
    return tokens, reference_logprobs(folder, tokens, range(1, len(tokens) + 1))


def errors(label, ours, theirs):
    """Each position's largest difference and divergence. The largest of all are printed."""
    worst, divergence = np.abs(ours - theirs).max(axis=1), (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    print(f"{label}: largest difference {worst.max():.2g}, largest divergence {divergence.max():.2g}")
    return worst, divergence


@each_format
def test_granite_agrees_at_every_position(isa, weights):
    tokens, expected = granite_throughout()
    with backend_for("granite", isa, threads=2, weights=weights) as backend:
        ours = logprobs_throughout(backend, tokens)
    worst, divergence = errors(f"Granite, {isa}, {weights}", ours, expected)
    within = (worst < TOLERANCES[weights]["worst"]) & (divergence < TOLERANCES[weights]["divergence"])
    print(f"{within.sum()} of {len(within)} positions are within the tolerance for dense models")
    assert within.mean() > LEAST_SHARE
    assert_close(ours, expected, **ROUTED_TOLERANCES[weights])


def test_granite_gives_the_same_bits_in_one_step_and_token_by_token(isa):
    tokens, sampling = real_case("granite").tokens, Sampling(top_logprobs=5)
    with backend_for("granite", isa, threads=3) as backend:
        together = backend.run([Row(tokens, 0, 12, [0], 12, sampling)])[0]
        assert together == [
            backend.run([Row(tokens, at, at + 1, [1], 1, sampling)])[0][0] for at in range(12)
        ]


@each_format
def test_smollm3_agrees(isa, weights):
    _, tokens, lengths, expected = real_case("smollm3")
    with backend_for("smollm3", isa, threads=2, weights=weights) as backend:
        ours = logprobs_throughout(backend, tokens)[np.array(lengths) - 1]
    worst, divergence = errors(f"SmolLM3, {isa}, {weights}", ours, expected)
    assert divergence.max() < TOLERANCES[weights]["divergence"]
    if weights == "int8" and worst.max() >= REAL_INT8_TOLERANCE["worst"]:
        pytest.xfail("with 8-bit weights the largest difference exceeds SmolLM2's, as the manual says")
    assert worst.max() < TOLERANCES[weights]["worst"]
