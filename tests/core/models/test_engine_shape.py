"""The shapes of models beyond Llama and Qwen, and which back ends are given them."""

import random
from dataclasses import fields

import numpy as np
import pytest
import transformers

from support.architectures import ARCHITECTURE_MODELS, YARN
from support.checkpoints import TINY_CONFIG
from tercet_core.errors import UnsupportedModelError
from tercet_core.models.backend_features import BUILT_IN_FEATURES, require_features
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.support import engine_support
from tercet_core.shape import ModelShape
from tercet_proto.kv_spec import LayerKv
from tercet_workers.backends.architecture import inverse_frequencies

MIXED_LAYERS = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def config_of(name, **changes):
    settings = {"family": "llama", **TINY_CONFIG, **ARCHITECTURE_MODELS[name], **changes}
    settings.pop("hub_names", None)
    return {"model_type": settings.pop("family"), **settings}


def shape_of(name, **changes):
    return derive_shape(ModelConfig(config_of(name, **changes)))


@pytest.mark.parametrize("name", ARCHITECTURE_MODELS)
def test_an_absent_key_means_what_it_means_to_transformers(name):
    """Sizes are left in, since a wrong one cannot match a checkpoint."""
    given = config_of(name, num_hidden_layers=30, no_rope_layers=None, use_sliding_window=True)
    sizes = (*TINY_CONFIG, "model_type", "use_sliding_window", "num_experts_per_tok", "moe_intermediate_size")
    sizes += ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    bare = {key: given[key] for key in sizes if key in given}
    bare["n_routed_experts" if "n_group" in given else "num_local_experts"] = 16
    complete = transformers.AutoConfig.for_model(**bare).to_dict()
    assert derive_shape(ModelConfig(bare)) == derive_shape(ModelConfig(complete))
    assert derive_shape(ModelConfig(bare | {"rope_parameters": None})) == derive_shape(ModelConfig(complete))


def test_rope_is_that_of_transformers_for_any_parameters():
    rng = random.Random(0)
    optional = {
        "attention_factor": [0.8, 1.3],
        "beta_fast": [1, 16, 64],
        "beta_slow": [0.5, 1],
        "mscale": [0, 0.707, 1],
        "mscale_all_dim": [0, 0.707, 1],
        "truncate": [False, True],
        "original_max_position_embeddings": [64, 4096],
    }
    for _ in range(100):
        rope = {"rope_type": rng.choice(["yarn", "yarn", "linear"]), "factor": rng.choice([1.0, 2.5, 40.0])}
        rope["rope_theta"] = rng.choice([500.0, 1e4, 5e6])
        rope |= {key: rng.choice(values) for key, values in optional.items() if rng.random() < 0.5}
        given = config_of("linear-rope", head_dim=rng.choice([8, 128]), rope_parameters=rope)
        shape, config = derive_shape(ModelConfig(given)), transformers.AutoConfig.for_model(**given)
        frequencies, factor = transformers.ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        np.testing.assert_allclose(inverse_frequencies(shape), frequencies, rtol=1e-5)
        assert shape.rope_factor == pytest.approx(factor)


@pytest.mark.parametrize("key", ["seq_length", "max_sequence_length", "max_seq_len", "model_max_length"])
@pytest.mark.parametrize("value", [128, 4096, 10**30])
def test_a_leftover_of_training_does_not_change_the_context(key, value):
    config = ModelConfig(config_of("yarn", **{key: value}))
    assert derive_shape(config).max_context == config.default_context() == 512
    fused, torch, vllm = engine_support(config, 512)
    assert fused.runs and torch.runs
    assert vllm.runs == (value != 10**30)  # vLLM does read these keys.
    assert ("--hf-overrides extends its context of 128" in vllm.reason) == (value == 128)


def test_the_kv_of_each_layer_follows_from_its_kind():
    assert shape_of("gpt-oss").kv_spec.by_layer == (LayerKv(2, 16, 16, 40), LayerKv(2, 16, 16))
    assert shape_of("qwen2-window").kv_spec.by_layer == (LayerKv(2, 16, 16), LayerKv(2, 16, 16, 21))
    assert shape_of("deepseek-v3").kv_spec.by_layer == (LayerKv.latent(32, 8),) * 2
    assert shape_of("qwen2-window").for_context(21).kv_spec.is_dense


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("mixtral", {"quantization_config": {"quant_method": "mxfp4"}}, "quant_method mxfp4"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ("qwen3-moe", {"norm_topk_prob": "no"}, "norm_topk_prob"),
        ("qwen3-moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("granite", {"attention_bias": True}, "attention_bias"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("yarn", {"rope_parameters": YARN | {"rope_theta": 1}}, "rope_theta"),
        ("gpt-oss", {"layer_types": ["sliding_attention", "chunked_attention"]}, "layer_types"),
        ("mixtral", MIXED_LAYERS, "layer_types"),
        ("qwen3-moe", MIXED_LAYERS | {"use_sliding_window": True}, "layer_types"),
        ("smollm3", MIXED_LAYERS | {"num_hidden_layers": 2}, "use_sliding_window"),
        ("yarn", {"rope_scaling": {"type": "yarn", "factor": 4}}, "another rope_theta"),
        ("yarn", {"rope_parameters": LLAMA3, "original_max_position_embeddings": 256}, "two values"),
        ("gpt-oss", {"attention_bias": False}, "attention_bias"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"n_group": 5}, "n_group"),
        ("deepseek-v3", {"n_group": 6, "topk_group": 1}, "topk_group"),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, named):
    with pytest.raises(UnsupportedModelError, match=named):
        shape_of(name, **changes)


def test_any_value_in_any_field_gives_a_shape_or_a_refusal():
    rng, refused = random.Random(0), 0
    values = [None, True, -1, 0, 1, 2.5, 2**31 - 1, 10**400, float("nan"), "", "x", [], [[]], {}, {"a": {}}]
    for _ in range(3000):
        config = config_of(rng.choice(list(ARCHITECTURE_MODELS)))
        rope = config["rope_parameters"] = dict(config.get("rope_parameters", YARN))
        part = rng.choice([config, config, rope])
        part[rng.choice([*part, "layer_types", "quantization_config", "beta_fast"])] = rng.choice(values)
        try:
            shape = derive_shape(ModelConfig(config))
        except UnsupportedModelError:
            refused += 1
        else:
            assert shape.parameters > 0 and shape.kv_values_per_token > 0
    assert 0 < refused < 3000


def test_every_field_that_an_old_back_end_ignores_is_a_feature():
    """A new field with a default must be added to `features`, or to this test's exceptions."""
    needs_another = {"layers_without_window"}  # It does nothing without `sliding_window`.
    harmless = {"prediction_layers"}
    names = [it.name for it in fields(ModelShape)]
    old = {name: getattr(shape_of("yarn", rope_parameters=None), name) for name in names[:16]}
    assert not ModelShape(**old).features
    for name in set(names[16:]) - needs_another - harmless:
        value = shape_of("mixtral").experts if name == "experts" else 2
        assert ModelShape(**old, **{name: value}).features, name


@pytest.mark.parametrize("name", ARCHITECTURE_MODELS)
def test_a_back_end_must_have_declared_each_feature(name):
    shape = shape_of(name)
    require_features(shape, "torch", BUILT_IN_FEATURES["torch"])
    for feature in shape.features:
        with pytest.raises(UnsupportedModelError, match=f"needs {feature}, which the acme back end lacks"):
            require_features(shape, "acme", shape.features - {feature})


def test_a_back_end_without_windows_runs_a_context_that_fits_in_one():
    shape = shape_of("mistral-window")
    require_features(shape.for_context(40), "acme", ())
    with pytest.raises(UnsupportedModelError, match="set maxContext to 40 or less"):
        require_features(shape.for_context(41), "acme", ())
