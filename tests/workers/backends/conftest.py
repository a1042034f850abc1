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
# The router has two panels, and the window ends within a segment of attention.
SPECIAL_MODELS = {
    "ragged-experts": {
        "family": "qwen3_moe",
        **RAGGED,
        "num_experts": 35,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 37,
        "mlp_only_layers": [1],
    },
    "ragged-window": {
        "family": "qwen3",
        **RAGGED,
        "use_sliding_window": True,
        "sliding_window": 270,
        "max_window_layers": 1,
    },
}
"""For the tests that name them. `any_model` leaves them out."""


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
    """Gives the folder of one of MODELS or SPECIAL_MODELS, which tests must not change."""
    models = MODELS | SPECIAL_MODELS

    @functools.cache
    def write(name):
        return write_checkpoint(tmp_path_factory.mktemp(name), max_position_embeddings=1100, **models[name])

    return write


@pytest.fixture(params=MODELS)
def any_model(request, checkpoint):
    return checkpoint(request.param)
