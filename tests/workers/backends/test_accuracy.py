"""The back ends against transformers in 32 bits. docs/deploy/models.md states these tolerances."""

import functools
import os
from array import array
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from support.processes import SMOL
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model
from tercet_proto.keys import PAGE_TOKENS
from workers.backends.harness import logprobs_after, open_backend, pages_for, random_tokens, reference

# Around the ends of pages, blocks of tokens, segments of attention and the largest step.
BOUNDARIES = [1, 2, *(edge + side for edge in (32, 64, 96, 256, 512, 1024) for side in (-1, 0, 1))]
TINY_TOLERANCE = {"worst": 0.25, "divergence": 0.003}
REAL_TOLERANCE = {"worst": 0.5, "divergence": 0.003}
TINY_INT8_TOLERANCE = {"worst": 0.6, "divergence": 0.015}
REAL_INT8_TOLERANCE = {"worst": 1.5, "divergence": 0.03}
REAL_TOKENS = int(os.environ.get("TERCET_TEST_TOKENS", 260))


def lengths_up_to(limit):
    return [*(length for length in BOUNDARIES if length < limit - 1), limit - 1, limit]


def errors_by_position(ours, theirs):
    """The largest difference and the KL divergence."""
    return np.abs(ours - theirs).max(axis=1), (np.exp(theirs) * (theirs - ours)).sum(axis=1)


def assert_close(ours, theirs, *, worst, divergence):
    """Log probabilities are logits less a constant, so they are compared over the whole vocabulary."""
    differences, divergences = errors_by_position(ours, theirs)
    assert differences.max() < worst
    assert divergences.max() < divergence


@functools.cache
def tiny_case(folder):
    tokens = random_tokens(folder, read_shape(folder).max_context)
    lengths = lengths_up_to(len(tokens))
    return tokens, lengths, *reference(folder, tokens, lengths)


def test_tiny_models_agree_up_to_their_full_context(any_model, kind):
    tokens, lengths, expected, _ = tiny_case(any_model)
    ours = logprobs_after(open_backend(any_model, kind, threads=2), tokens, lengths)
    assert_close(ours, expected, **TINY_TOLERANCE)


def test_tiny_models_nearly_agree_with_8_bit_weights(any_model, isa):
    tokens, lengths, expected, _ = tiny_case(any_model)
    ours = logprobs_after(open_backend(any_model, isa, threads=2, weights="int8"), tokens, lengths)
    assert_close(ours, expected, **TINY_INT8_TOLERANCE)


def test_a_prompt_longer_than_a_step_agrees(any_model, kind):
    tokens, _, expected, _ = tiny_case(any_model)
    ours = logprobs_after(open_backend(any_model, kind), tokens, [len(tokens)])
    assert_close(ours, expected[-1:], **TINY_TOLERANCE)


def test_exported_pages_hold_the_keys_and_values_of_transformers(any_model, kind):
    tokens, _, _, kv = tiny_case(any_model)
    backend = open_backend(any_model, kind)
    logprobs_after(backend, tokens[: 2 * PAGE_TOKENS], [2 * PAGE_TOKENS])
    for index, page in enumerate([1, 0]):
        expected = kv[:, :, :, index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
        bits = np.frombuffer(backend.export_page(page), "<u2").astype(np.uint32) << 16
        np.testing.assert_allclose(bits.view(np.float32).reshape(expected.shape), expected, atol=0.25)


@pytest.fixture(scope="module")
def real_case():
    folder = fetch_model(SMOL, weights=True)
    story = (
        "The harbour master kept two ledgers. In the first she wrote the name of every ship, its cargo and "
        "the hour at which it tied up; in the second, what the crews told her about the weather. Ship {} "
        "carried {} barrels, and its captain said:\n\ndef tide(hour):\n    return {} * sin(hour / 2)\n\n"
    )
    text = "".join(story.format(n, 37 * n % 101, n / 4) for n in range(1, REAL_TOKENS // 50 + 2))
    tokens = array("i", Tokenizer.from_file(str(Path(folder) / "tokenizer.json")).encode(text).ids)
    lengths = lengths_up_to(REAL_TOKENS)
    return folder, tokens[:REAL_TOKENS], lengths, reference(folder, tokens[:REAL_TOKENS], lengths)[0]


def test_the_real_model_agrees(real_case, kind):
    folder, tokens, lengths, expected = real_case
    backend = open_backend(folder, kind, threads=2, pages=pages_for(len(tokens)))
    assert_close(logprobs_after(backend, tokens, lengths), expected, **REAL_TOLERANCE)


def test_the_real_model_nearly_agrees_with_8_bit_weights(real_case, isa):
    folder, tokens, lengths, expected = real_case
    backend = open_backend(folder, isa, threads=2, pages=pages_for(len(tokens)), weights="int8")
    assert_close(logprobs_after(backend, tokens, lengths), expected, **REAL_INT8_TOLERANCE)
