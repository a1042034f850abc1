import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from support.sessions import random_prompt
from tercet.conform.reference.model import ReferenceModel

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


MODELS = ARCHITECTURE_MODELS | {
    "llama3-rope": {"rope_parameters": LLAMA3},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3"},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_reference_agrees_with_transformers(tmp_path, name):
    """Its KV is what transformers caches, in the same order. The prompt is longer than every window."""
    folder, tokens = write_checkpoint(tmp_path, **MODELS[name]), random_prompt(70)
    model, cache = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), DynamicCache()
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens]), cache=cache).logits[0, -3:].log_softmax(-1)
    reference = ReferenceModel.read(folder)
    kv = reference.kv(tokens)
    for ours, theirs in zip(kv.layers, cache.layers, strict=True):
        keys, values = theirs.keys[0], theirs.values[0]
        if reference.shape.latent:
            keys, values = torch.cat([keys, values], dim=-1), values[..., :0]
        np.testing.assert_allclose(ours.keys, keys, atol=1e-3)
        np.testing.assert_allclose(ours.values, values, atol=1e-3)
    np.testing.assert_allclose(reference.logprobs(tokens, 3), logprobs, atol=1e-3)
    np.testing.assert_allclose(reference.logprobs(tokens[64:], 3, past=kv[:64]), logprobs, atol=1e-3)
