"""The torch back end against transformers, on real weights."""

import pytest
from tests_models.real_models import REAL_MODELS, real_case

from workers.backends.harness import logprobs_after, open_backend, pages_for
from workers.backends.test_accuracy import REAL_TOLERANCE, assert_close


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_real_model_agrees(name):
    folder, tokens, lengths, expected = real_case(name)
    backend = open_backend(folder, "torch", pages=pages_for(len(tokens)), context=len(tokens))
    assert_close(logprobs_after(backend, tokens, lengths), expected, **REAL_TOLERANCE)
