"""The torch back end against transformers, on real weights."""

import numpy as np
from tests_models.real_models import real_case

from tercet_workers.backends.torch.mlp import MixtureOfExperts
from workers.backends.harness import logprobs_after, open_backend, pages_for
from workers.backends.test_accuracy import REAL_TOLERANCE, assert_close


def logprobs(name, kv_format):
    folder, tokens, lengths, _ = real_case(name)
    settings = {"pages": pages_for(len(tokens)), "context": len(tokens), "kv_format": kv_format}
    return logprobs_after(open_backend(folder, "torch", **settings), tokens, lengths)


def test_smollm3_agrees():
    assert_close(logprobs("smollm3", "bf16"), real_case("smollm3").expected, **REAL_TOLERANCE)


def test_granite_agrees(monkeypatch):
    """Rounding the cache to bf16 changes some tokens' experts, where the router's scores are nearly tied.

    That moves unlikely tokens a long way, so there only the divergence is held to its tolerance.
    """
    _, _, lengths, expected = real_case("granite")
    route, choices = MixtureOfExperts._route, []

    def recording(self, logits):
        chosen, shares = route(self, logits)
        choices.append(sorted(chosen[-1].tolist()))  # Each step ends at one of `lengths`.
        return chosen, shares

    monkeypatch.setattr(MixtureOfExperts, "_route", recording)
    np.testing.assert_allclose(logprobs("granite", "f32"), expected, atol=0.001)
    ours = logprobs("granite", "bf16")
    exact, rounded = np.reshape(choices, (2, len(lengths), -1))
    same_experts = (exact == rounded).all(axis=1)
    assert same_experts.mean() >= 0.5
    assert_close(ours[same_experts], expected[same_experts], **REAL_TOLERANCE)
    assert_close(ours, expected, **REAL_TOLERANCE | {"worst": np.inf})
