"""Both back ends against transformers at every position, on the real weights of a mixture of experts.

docs/deploy/models.md states the tolerances, and the figures that these tests print.
"""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from tests_models.real_models import TOLERANCES, real_case, reference_logprobs, report

from tercet_core.models.engine_shape import read_shape
from tercet_workers.backends.base import Row, Sampling
from tercet_workers.backends.fused import _native
from workers.backends.harness import logprobs_throughout, open_backend, pages_for
from workers.backends.routing import CLEAR_MARGIN, GivenExperts, logprobs_and_experts
from workers.backends.test_accuracy import assert_close

ISAS = _native.instruction_sets()
REROUTED = {"bf16": {"worst": 2, "divergence": 0.01}, "int8": {"worst": 3, "divergence": 0.1}}
"""Bounds, set from measurements, for the difference from transformers when it chooses its own experts."""
LEAST_SHARE = 0.85
"""Of the positions, which must then still be within the tolerance."""


@pytest.fixture(scope="module")
def granite():
    folder, tokens, *_ = real_case("granite")
    return folder, tokens, reference_logprobs(folder, tokens, range(1, len(tokens) + 1))


def backend_for(granite, kind, **settings):
    folder, tokens, _ = granite
    return closing(open_backend(folder, kind, pages=pages_for(len(tokens)), context=len(tokens), **settings))


@pytest.mark.parametrize(
    ("kind", "weights", "kv_format"),
    [("torch", "bf16", it) for it in ("f16", "bf16")]
    + [(isa, it, "bf16") for isa in ISAS for it in TOLERANCES],
)
def test_it_agrees_given_the_same_experts_and_weights(granite, kind, weights, kv_format):
    (folder, tokens, expected), tolerance = granite, TOLERANCES[weights]
    shape, label = read_shape(folder), f"{kind}, {weights} weights, {kv_format} cache"
    with backend_for(granite, kind, threads=2, weights=weights, kv_format=kv_format) as backend:
        ours, experts = logprobs_and_experts(backend, tokens, shape)
    given = GivenExperts(experts, shape)
    alike = reference_logprobs(folder, tokens, range(1, len(tokens) + 1), weights, given)
    report(f"{label}, the same experts and weights", ours, alike)
    worst, divergence = report(f"{label}, its own experts", ours, expected)
    within = (worst < tolerance["worst"]) & (divergence < tolerance["divergence"])
    gaps = np.array(given.gaps)
    print(f"{within.sum()} positions within; {np.mean(gaps > 0):.1%} rerouted, largest gap {gaps.max():.2g}")
    assert_close(ours, alike, **tolerance)
    assert gaps.max() < CLEAR_MARGIN
    assert within.mean() > LEAST_SHARE
    assert_close(ours, expected, **REROUTED[weights])
    if weights == "int8":
        assert within[1:].all()  # The manual says why the first token is further off.
    if kind == "torch":
        assert divergence.max() < tolerance["divergence"]


def test_with_an_f32_cache_torch_agrees_closely(granite):
    _, tokens, expected = granite
    with backend_for(granite, "torch", kv_format="f32") as backend:
        worst, _ = report("torch, f32 cache", logprobs_throughout(backend, tokens), expected)
    assert worst.max() < 0.001


def test_transformers_in_bf16_is_further_off_than_the_bound(granite):
    folder, tokens, expected = granite
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        theirs = model(torch.tensor([list(tokens)])).logits[0].double().log_softmax(-1).numpy()
    worst, _ = report("transformers in bf16", theirs, expected)
    assert worst.max() > REROUTED["bf16"]["worst"]


@pytest.mark.parametrize("isa", ISAS)
def test_fused_gives_the_same_bits_in_one_step_and_token_by_token(granite, isa):
    tokens, sampling = granite[1], Sampling(top_logprobs=5)
    with backend_for(granite, isa, threads=3) as backend:
        together = backend.run([Row(tokens, 0, 12, [0], 12, sampling)])[0]
        assert together == [
            backend.run([Row(tokens, at, at + 1, [1], 1, sampling)])[0][0] for at in range(12)
        ]
