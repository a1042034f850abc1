"""Compares a pool's answers with transformers', on the files that the pool's pods read.

PyTorch and transformers are imported late, since most runs of the suite do without them.
"""

from functools import cache
from pathlib import Path

import pytest

from harness.kubectl import run

_TOLERANCE = 0.25
"""In log probability. vLLM computes in bfloat16, and the reference in float32."""


@cache
def _hub_cache():
    return Path(run(Path(__file__).parents[1] / "fetch-model", "--vllm").strip()) / "hub"


def _folder(model):
    repository = _hub_cache() / f"models--{model['source'].replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs/main").read_text()


def tokenizer_of(model):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(_folder(model))


class Reference:
    """A model, with or without an adapter."""

    def __init__(self, model, adapter=None):
        import peft
        import torch
        import transformers

        torch.set_num_threads(1)  # Beside busy pods, several threads would mostly wait for each other.
        self._tokenizer = tokenizer_of(model)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(_folder(model), dtype="float32")
        if adapter:
            self._model = peft.PeftModel.from_pretrained(self._model, _folder(adapter))

    def disagreements(self, prompt, logprobs):
        """The tokens of a greedy answer that are not the likeliest, or that have another score here.

        Texts cannot be compared, because rounding decides between two tokens that nearly tie.
        """
        import torch

        tokens = [token for text in logprobs.tokens for token in self._tokenizer.encode(text)]
        with torch.inference_mode():
            rows = (
                self._model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            )
        ours, best = rows[range(len(tokens)), tokens].tolist(), rows.max(-1).values.tolist()
        return [
            (text, theirs, score, highest)
            for text, theirs, score, highest in zip(
                logprobs.tokens, logprobs.token_logprobs, ours, best, strict=True
            )
            if (theirs, highest) != pytest.approx((score, score), abs=_TOLERANCE)
        ]
