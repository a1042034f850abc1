import json
import random
from dataclasses import replace

import pytest

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.engine_shape import derive_shape, read_shape
from tercet_core.models.sizing import size_of
from tercet_core.shape import Llama3Scaling

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 1024,
}


def shape_of(family="llama", **changes):
    return derive_shape(ModelConfig(CONFIG | {"model_type": family, "architectures": None} | changes))


def test_sizes_follow_from_the_config():
    shape = derive_shape(ModelConfig(CONFIG))
    assert (shape.head_size, shape.kv_values_per_token) == (64, 11_520)
    assert shape.parameters == 134_515_008 - 61 * 576  # SmolLM2-135M, less its norms.
    assert shape_of(num_key_value_heads=None).kv_heads == 9
    assert shape_of("qwen3").head_size == 128


def test_rope_reads_the_same_from_transformers_4_and_5():
    old = shape_of(rope_theta=5e5, rope_scaling=LLAMA3)
    assert old == shape_of(rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    assert old == replace(shape_of(), rope_theta=5e5, rope_scaling=Llama3Scaling(8, 1, 4, 1024))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma3"}, "model_type 'gemma3'"),
        ({"model_type": None}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ({"rope_scaling": LLAMA3 | {"factor": None}}, "factor"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"head_dim": 63}, "head_dim"),
        ({"hidden_size": "576"}, "hidden_size"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"num_hidden_layers": 1.5}, "num_hidden_layers"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named):
    with pytest.raises(UnsupportedModelError, match=named):
        derive_shape(ModelConfig(CONFIG | changes))


@pytest.mark.parametrize(
    ("family", "changes", "window"),
    [
        ("mistral", {}, 4096),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", {"sliding_window": 100, "use_sliding_window": False}, None),
        ("qwen3", {"sliding_window": 100, "use_sliding_window": True}, 100),
    ],
)
def test_a_sliding_window_matters_only_to_a_longer_context(family, changes, window):
    shape = shape_of(family, **changes)
    assert shape.for_context(8192).sliding_window == window
    assert not shape.for_context(window or 8192).features


def test_the_context_cannot_pass_the_models():
    with pytest.raises(UnsupportedModelError, match=r"maxContext is 8193.*8192"):
        shape_of().context(8193)


def test_any_value_in_any_field_gives_a_shape_or_a_refusal():
    rng, refused = random.Random(0), 0
    keys = [*CONFIG, *LLAMA3, "head_dim", "rope_theta", "rope_scaling", "hidden_act", "sliding_window"]
    values = [None, True, -1, 0, 1, 2.5, 10**400, float("inf"), "", "x", [], [[]], {}, {"a": {}}]
    for _ in range(2000):
        scaling = LLAMA3 | {rng.choice(keys): rng.choice(values)}
        changes = {"rope_scaling": scaling, rng.choice(keys): rng.choice(values)}
        try:
            assert shape_of(rng.choice(["llama", "mistral"]), **changes).parameters > 0
        except UnsupportedModelError:
            refused += 1
    assert 0 < refused < 2000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    assert read_shape(tmp_path) == derive_shape(ModelConfig(CONFIG))


@pytest.mark.parametrize("content", [None, b"", b"[]", b"\xff\x00\xfe", b"[" * 100_000], ids=range(5))
def test_an_unreadable_config_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(UnsupportedModelError, match=r"config\.json"):
        read_shape(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_config_and_its_shape_agree_on_sizes(family):
    config = ModelDimensions(CONFIG | {"model_type": family, "architectures": None})
    shape = derive_shape(config)
    assert tuple(layer.kv for layer in config.attention) == shape.kv_spec.within(64).by_layer
    assert config.parameters == shape.parameters


def test_latent_attention_stores_one_vector_a_token_and_is_refused_by_the_engine():
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    config = ModelConfig(CONFIG | latent)
    assert size_of(config).kv_bytes_per_token == 30 * (512 + 64) * 2
    with pytest.raises(UnsupportedModelError, match="kv_lora_rank"):
        derive_shape(config)


def test_a_multimodal_config_gives_its_language_model_but_no_shape():
    config = ModelConfig({"model_type": "llava", "eos_token_id": [2, "x", -1], "text_config": CONFIG})
    assert (config.vocabulary_size, config.max_context(), config.eos_tokens) == (49152, 8192, [2])
    with pytest.raises(UnsupportedModelError, match="model_type 'llava'"):
        derive_shape(config)


def test_a_key_is_checked_only_when_it_is_needed():
    config = ModelConfig({"vocab_size": 320, "layer_types": ["mamba"]}, "the config.json of m")
    assert config.vocabulary_size == 320
    with pytest.raises(UnsupportedModelError, match=r"max_position_embeddings in the config\.json of m"):
        config.max_context()


@pytest.mark.parametrize(
    "stray",
    [{"text_config": {"model_type": "qwen3", "hidden_size": 64}}, {"linear_bias": 0}, {"layer_types": ["x"]}],
)
def test_keys_of_other_architectures_do_not_change_a_shape(stray):
    assert derive_shape(ModelConfig(CONFIG | stray)) == derive_shape(ModelConfig(CONFIG))
