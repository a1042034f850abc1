"""Real models that are too large for `make test`, and what transformers makes of one text with each."""

import functools
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings

REAL_MODELS = {
    "granite": ModelSettings(name="granite", source="ibm-granite/granite-3.1-1b-a400m-instruct"),
    "smollm3": ModelSettings(name="smollm3", source="HuggingFaceTB/SmolLM3-3B"),
}
LENGTHS = [1, 2, 31, 32, 33, 63, 64, 65, 96, 129, 130, 131]
_STORY = (
    "The lighthouse keeper logged every storm. Storm {} lasted {} hours, and afterwards she wrote:\n\n"
    "def height(wind):\n    return {} * wind ** 2\n\nThen she climbed the stairs and trimmed the lamp. "
)


class RealCase(NamedTuple):
    folder: Path
    tokens: array
    lengths: list[int]
    expected: np.ndarray
    """The next token's log probabilities after each of `lengths`."""


@functools.cache
def real_case(name):
    folder = fetch_model(REAL_MODELS[name], weights=True)
    text = "".join(_STORY.format(n, 37 * n % 101, n / 4) for n in range(1, 6))
    tokens = array("i", Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[: LENGTHS[-1]])
    return RealCase(folder, tokens, LENGTHS, reference_logprobs(folder, tokens, LENGTHS))


def reference_logprobs(folder, tokens, lengths):
    """From transformers in 32 bits. Each layer is widened only while it runs, which halves the memory."""
    import torch
    import transformers

    def widen(module, *_):
        module.float()

    def release(module, *_):
        module.to("meta")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        widen(module)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(release)
    with torch.no_grad():
        output = model(torch.tensor([list(tokens)]), logits_to_keep=torch.tensor(lengths) - 1)
    return output.logits[0].double().log_softmax(-1).numpy()
