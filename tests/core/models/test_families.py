"""Configs in the forms that large open models publish, with small sizes of our own."""

import json
import random

import pytest
import transformers

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.attention import layer_windows
from tercet_core.models.config import ModelConfig
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.sizing import ModelSize, size_of

TEXT = {
    "model_type": "other",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 512,
}
ATTENTION, MLP, EMBEDDINGS = 2 * 64 * (64 + 32), 3 * 64 * 96, 2 * 64 * 1000
BLOCK = {"attention": {"n_heads_in_group": 2, "no_op": False}, "ffn": {"ffn_mult": 6.0}}
FORMS = {
    "gemma": {
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "sliding_window": 8,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "searched": {
        "intermediate_size": None,
        "num_key_value_heads": None,
        "block_configs": [BLOCK] * 3 + [{"attention": {"no_op": True}, "ffn": {"ffn_mult": 6.1}}],
    },
    "delta": {
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "mamba_ssm_dtype": "float32",
    },
    "mamba": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-*E",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_latent_size": 16,
    },
    "compressed": {
        "compress_ratios": [0, 4, 128, 0],
        "sliding_window": 8,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "index_n_heads": 2,
        "index_head_dim": 8,
        "index_topk": 10,
    },
    "sparse": {
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1, 1, 1],
            "sparse_topk_blocks": 2,
            "sparse_block_size": 16,
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 8,
        }
    },
}


@pytest.mark.parametrize(
    "fields",
    [
        {"text_config": TEXT},
        {"llm_config": TEXT, "vocab_size": 5},
        {"thinker_config": {"text_config": TEXT}},
        TEXT | {"text_config": {"vocab_size": None}},
    ],
)
def test_the_language_model_is_found_where_it_is_nested(fields):
    config = ModelConfig(fields)
    assert (config.vocabulary_size, config.max_context()) == (1000, 512)
    assert size_of(config) == ModelSize(2 * (4 * (ATTENTION + MLP) + EMBEDDINGS), 4 * 64 * 2, 512)


@pytest.mark.parametrize("model_type", ["gemma3_text", "llama"])
def test_defaults_that_a_nested_config_omits_are_those_of_transformers(model_type):
    real = transformers.AutoConfig.for_model(model_type).to_dict()
    fields = ModelConfig({"text_config": {"model_type": model_type}}).text_fields
    assert {"vocab_size", "max_position_embeddings"} < fields.keys()
    assert all(real[key] == value for key, value in fields.items() if key != "text_config")


def test_nested_end_tokens_count_only_if_the_top_level_has_none():
    assert ModelConfig({"text_config": {"eos_token_id": 2}, "eos_token_id": None}).eos_tokens == [2]
    assert ModelConfig({"text_config": {"eos_token_id": 2}, "eos_token_id": [7, 8]}).eos_tokens == [7, 8]


@pytest.mark.parametrize(
    ("changes", "longest", "default"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}}, 512, 512),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 512, 512),
        ({"rope_scaling": {"type": "linear", "factor": 2.5}}, 1280, 1280),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic", "factor": 2}}}, 1024, 1024),
        ({"rope_scaling": {"type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 512, 512),
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 128}, 512, 128),
        ({"seq_length": 256}, 256, 256),
        ({"model_max_length": 4096}, 4096, 4096),
        ({"max_position_embeddings": None, "n_positions": 64}, 64, 64),
    ],
)
def test_the_context_is_the_one_that_vllm_derives(changes, longest, default):
    config = ModelConfig({"text_config": TEXT | changes})
    assert (config.max_context(), config.default_context()) == (longest, default)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma2", {}),
        ("gemma3_text", {}),
        ("cohere2", {}),
        ("llama4_text", {}),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 5}),
        ("qwen3", {"sliding_window": 8}),
    ],
)
def test_windows_without_layer_types_are_those_that_transformers_fills_in(model_type, changes):
    fields = transformers.AutoConfig.for_model(model_type, num_hidden_layers=12, **changes).to_dict()
    without = ModelConfig(fields | changes | {"layer_types": None})
    assert layer_windows(without) == layer_windows(ModelConfig(fields))


def test_gemma_4_has_experts_beside_its_mlp_and_other_sizes_in_full_layers():
    model = ModelDimensions({"text_config": TEXT | FORMS["gemma"]})
    assert [layer.kv[:4] for layer in model.attention] == [(2, 16, 16, 8)] * 3 + [(1, 32, 32, None)]
    full, experts = 64 * (2 * 4 * 32 + 32), 8 * (3 * 64 * 16 + 64)
    assert model.parameters == 3 * ATTENTION + full + 4 * (MLP + experts) + EMBEDDINGS
    assert model.experts.chosen_share == 1 / 4


def test_a_searched_architecture_has_the_sizes_of_each_block():
    model = ModelDimensions(TEXT | FORMS["searched"])
    assert len(model.attention) == 3
    assert model.parameters == 3 * ATTENTION + 3 * 64 * (3 * 256 + 512) + EMBEDDINGS


def test_sparse_layers_pick_tokens_by_an_index():
    layers = ModelDimensions(TEXT | FORMS["sparse"]).attention
    assert [(it.attended, it.kv.values_per_token) for it in layers] == (
        [(None, 64)] + [(32, 64)] * 3 + [(None, 8)] * 3
    )


def test_a_recurrent_layer_holds_one_state_whatever_the_length():
    delta, mamba = (ModelDimensions(TEXT | FORMS[name]) for name in ("delta", "mamba"))
    held = [
        [(it.kv.window, it.kv.values_per_token, it.value_bytes) for it in m.attention] for m in (delta, mamba)
    ]
    assert held == [[(1, 512, 4)] * 3 + [(None, 64, None)], [(1, 1024, 2), (None, 64, None)]]
    assert (mamba.mixing_layers, mamba.mlp_layers, mamba.experts.layers) == (2, 1, 1)
    assert mamba.experts.routed_parameters == 8 * 2 * 16 * 96
    assert size_of(delta) is size_of(mamba) is None


def test_compressed_layers_keep_a_window_and_one_entry_for_several_tokens():
    layers = ModelDimensions(TEXT | FORMS["compressed"]).attention
    assert [(it.attended, it.stride) for it in layers] == [(8, 1)] * 4 + [(40, 4), (None, 4), (None, 128)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["linear_attention", "full_attention"] * 2}, r"recurrent state \(linear_attention"),
        ({"ssm_state_size": 8}, r"recurrent state \(ssm_state_size"),
        ({"linear_attn_config": {"kda_layers": [1]}}, "recurrent state"),
        ({"compress_ratios": [0, 4, 128, 4]}, "it looks for q_lora_rank"),
        ({"num_kv_shared_layers": 2}, "shares KV"),
        ({"layer_types": ["new"] * 4}, "the kind 'new'"),
        ({"num_experts": 4}, "does not know how model_type 'other' states its sizes"),
    ],
)
def test_what_cannot_be_sized_is_refused_with_the_cause_and_still_served(changes, cause):
    model = ModelDimensions({"text_config": TEXT | changes})
    with pytest.raises(UnsupportedModelError, match=cause):
        model.check()
    with pytest.raises(UnsupportedModelError, match=cause if "recurrent" in cause else "model_type"):
        derive_shape(model)
    assert (size_of(model), model.vocabulary_size, model.default_context()) == (None, 1000, 512)


def test_quantisation_is_found_in_each_place(tmp_path):
    assert (
        ModelConfig({"text_config": {"quantization_config": {"quant_method": "awq"}}}).quantization == "awq"
    )
    (tmp_path / "config.json").write_text(json.dumps(TEXT))
    assert ModelConfig.read(tmp_path).quantization is None
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert ModelConfig.read(tmp_path).quantization == "fp8"


def test_any_value_in_any_key_gives_sizes_or_a_refusal():
    rng, refused = random.Random(0), 0
    others = ["rope_scaling", "per_layer_config", "hybrid_layer_pattern", "moe_layer_freq", "text_config"]
    values = [None, True, -1, 0, 3, 2.5, 10**400, "", "x", [], [[]] * 4, [1] * 4, {}, {"1": {"head_dim": []}}]
    for _ in range(2000):
        fields = TEXT | rng.choice([*FORMS.values()])
        model = ModelDimensions(fields | {rng.choice([*fields, *others]): rng.choice(values) for _ in "ab"})
        try:
            model.check()
            assert model.parameters > 0 and model.default_context() > 0
        except UnsupportedModelError:
            refused += 1
    assert 0 < refused < 2000
