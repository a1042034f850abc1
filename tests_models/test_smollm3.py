"""Both back ends against transformers, on SmolLM3's real weights."""

import functools
from contextlib import closing

import numpy as np
import pytest
from tests_models.real_models import TOLERANCES, real_case, reference_logprobs, report

from tercet_workers.backends.fused import _native
from workers.backends.harness import logprobs_after, open_backend, pages_for
from workers.backends.test_accuracy import assert_close

ISAS = _native.instruction_sets()


def logprobs_of(kind, weights):
    folder, tokens, lengths, _ = real_case("smollm3")
    sizes = {"pages": pages_for(len(tokens)), "context": len(tokens)}
    with closing(open_backend(folder, kind, threads=2, weights=weights, **sizes)) as backend:
        return logprobs_after(backend, tokens, lengths)


@pytest.mark.parametrize("kind", ["torch", *ISAS])
def test_it_agrees(kind):
    ours, expected = logprobs_of(kind, "bf16"), real_case("smollm3").expected
    report(kind, ours, expected)
    assert_close(ours, expected, **TOLERANCES["bf16"])


@pytest.mark.parametrize("isa", ISAS)
def test_it_nearly_agrees_with_8_bit_weights(isa):
    """After a single token, rounding the weights moves unlikely tokens too far, in transformers too."""
    _, _, lengths, expected = real_case("smollm3")
    ours, longer, tolerance = logprobs_of(isa, "int8"), np.array(lengths) > 1, TOLERANCES["int8"]
    report(f"{isa}, the same weights", ours, with_8_bit_weights())
    report(f"{isa}, after more than one token", ours[longer], expected[longer])
    _, divergence = report(f"{isa}, everywhere", ours, expected)
    report("transformers with 8-bit weights", with_8_bit_weights(), expected)
    assert_close(ours, with_8_bit_weights(), **tolerance)
    assert_close(ours[longer], expected[longer], **tolerance)
    assert divergence.max() < tolerance["divergence"]


@functools.cache
def with_8_bit_weights():
    folder, tokens, lengths, _ = real_case("smollm3")
    return reference_logprobs(folder, tokens, lengths, "int8")
