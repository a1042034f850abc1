import functools

import pytest

from support.checkpoints import write_checkpoint
from tercet_workers.backends.fused import _native

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
# No size is a multiple of a vector or a panel, and a KV head's queries straddle blocks.
RAGGED = {
    "vocab_size": 1301,
    "hidden_size": 70,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 42,
}
MODELS = {
    "llama": {"family": "llama"},
    "llama3-tied": {"family": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "llama-f16-no-groups": {"family": "llama", "dtype": "float16", "num_key_value_heads": 4},
    "mistral-f32": {"family": "mistral", "dtype": "float32", "rms_norm_eps": 0.01},
    "qwen2-sharded": {"family": "qwen2", "shard_size": "40KB"},
    "qwen3": {"family": "qwen3", "head_dim": 128},
    "ragged": {"family": "qwen3", **RAGGED},
}


@pytest.fixture(params=_native.instruction_sets())
def isa(request):
    """Each instruction set that this CPU can run."""
    return request.param


@pytest.fixture(params=[*_native.instruction_sets(), "torch"])
def kind(request):
    """Each back end that this CPU can run."""
    return request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of one of MODELS, which tests must not change."""

    @functools.cache
    def write(name):
        return write_checkpoint(tmp_path_factory.mktemp(name), max_position_embeddings=1100, **MODELS[name])

    return write


@pytest.fixture(params=MODELS)
def any_model(request, checkpoint):
    return checkpoint(request.param)
