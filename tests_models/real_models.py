"""Real models that are too large for `make test`, and what transformers makes of one text with each."""

import functools
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings
from workers.backends.routing import hook_routers
from workers.backends.test_accuracy import REAL_INT8_TOLERANCE, REAL_TOLERANCE, errors_by_position
from workers.backends.test_int8 import SPAN

REAL_MODELS = {
    "granite": ModelSettings(name="granite", source="ibm-granite/granite-3.1-1b-a400m-instruct"),
    "smollm3": ModelSettings(name="smollm3", source="HuggingFaceTB/SmolLM3-3B"),
}
TOLERANCES = {"bf16": REAL_TOLERANCE, "int8": REAL_INT8_TOLERANCE}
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


def reference_logprobs(folder, tokens, lengths, weights="bf16", on_routing=lambda output: None):
    """From transformers in 32 bits. Each layer is widened only while it runs, which halves the memory."""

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
    hook_routers(model, on_routing)
    if weights == "int8":
        assert model.lm_head.weight is model.model.embed_tokens.weight
        for name, module in model.model.named_modules():
            if not name.endswith("router"):
                module.register_forward_pre_hook(round_to_8_bits)
    with torch.no_grad():
        output = model(torch.tensor([list(tokens)]), logits_to_keep=torch.tensor(lengths) - 1)
    return output.logits[0].double().log_softmax(-1).numpy()


def round_to_8_bits(module, _):
    """Rounds a module's own matrices in place, as `fused` does. Each scale is rounded up to bf16."""
    for spans in (it.data.view(-1, SPAN) for it in module.parameters(recurse=False) if it.ndim > 1):
        least = spans.abs().amax(1, keepdim=True) / 127
        scale = ((least.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
        spans.mul_(1 / scale.clamp_min(1e-30)).round_().mul_(scale)


def report(label, ours, theirs):
    """Prints the largest of `errors_by_position`, and returns them all."""
    worst, divergence = errors_by_position(ours, theirs)
    print(f"{label}: largest difference {worst.max():.2g}, largest divergence {divergence.max():.2g}")
    return worst, divergence
