"""The torch back end against transformers, on real weights."""

import numpy as np
import torch
import transformers
from tests_models.real_models import real_case, reference_logprobs

from tercet_workers.backends.base import Row
from tercet_workers.backends.torch.mlp import MixtureOfExperts
from workers.backends.harness import by_token, logprobs_after, open_backend, pages_for
from workers.backends.schedules import EVERYTHING
from workers.backends.test_accuracy import REAL_TOLERANCE, assert_close


def backend_for(name, kv_format="auto"):
    folder, tokens, *_ = real_case(name)
    return open_backend(
        folder, "torch", pages=pages_for(len(tokens)), context=len(tokens), kv_format=kv_format
    )


def test_smollm3_agrees():
    _, tokens, lengths, expected = real_case("smollm3")
    assert_close(logprobs_after(backend_for("smollm3"), tokens, lengths), expected, **REAL_TOLERANCE)


def test_granite_agrees_at_every_position(monkeypatch):
    """Rounding the cache changes some tokens' experts, where the router's scores are nearly tied.

    That moves unlikely tokens a long way, so there only the divergence is held to its tolerance.
    """
    folder, tokens, *_ = real_case("granite")
    count, route, choices = len(tokens), MixtureOfExperts._route, {}
    expected = reference_logprobs(folder, tokens, range(1, count + 1))

    def recording(self, logits):
        chosen, shares = route(self, logits)
        choices.setdefault(kv_format, []).append(chosen.sort().values.numpy())
        return chosen, shares

    def report(label, logprobs):
        worst, divergence = (
            np.abs(logprobs - expected).max(),
            (np.exp(expected) * (expected - logprobs)).sum(1),
        )
        print(f"{label}: largest difference {worst:.2g}, largest divergence {divergence.max():.2g}")
        return worst

    monkeypatch.setattr(MixtureOfExperts, "_route", recording)
    theirs = report("transformers in bf16", in_bf16(folder, tokens))
    for kv_format in ("f32", "f16", "bf16"):
        row = Row(tokens, 0, count, range(pages_for(count)), count, EVERYTHING)
        ours = np.array([*map(by_token, backend_for("granite", kv_format).run([row])[0])])
        same = np.equal(choices[kv_format], choices["f32"]).all(axis=(0, 2))
        worst = report(f"{kv_format} cache, other experts at {count - same.sum()} positions", ours)
        assert worst < (0.001 if kv_format == "f32" else theirs)
        assert same.mean() > 0.5
        assert_close(ours[same], expected[same], **REAL_TOLERANCE)
        assert_close(ours, expected, **REAL_TOLERANCE | {"worst": np.inf})


def in_bf16(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].double().log_softmax(-1).numpy()
