import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.checkpoints import write_checkpoint
from support.sessions import random_prompt
from tercet.conform.reference import ReferenceModel

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {"rope_parameters": LLAMA3}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3", {})],
)
def test_the_reference_agrees_with_transformers(tmp_path, family, config):
    folder, tokens = write_checkpoint(tmp_path, family, **config), random_prompt(70)
    with torch.no_grad():
        output = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens]))
    kv = [[layer.keys[0].numpy(), layer.values[0].numpy()] for layer in output.cache.layers]
    trace = ReferenceModel(folder).run(tokens, last=3)
    np.testing.assert_allclose(trace.kv, kv, atol=1e-3)
    np.testing.assert_allclose(trace.logprobs, output.logits[0, -3:].log_softmax(-1).numpy(), atol=1e-3)
