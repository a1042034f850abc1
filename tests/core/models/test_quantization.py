"""The forms of `quantization_config` that checkpoints publish, on a small model of our own."""

import random

import pytest

from tercet_core.models.config import ModelConfig
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.quantization import WeightFormats, stored_weight_bytes

MODEL = {
    "model_type": "other",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "vocab_size": 1000,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
ATTENTION, MLP, EXPERT, EMBEDDINGS = 4 * 64 * 64, 3 * 64 * 96, 3 * 64 * 32, 2 * 64 * 1000
NVFP4, MXFP4 = 0.5625, 0.53125


def each_layer(*names):
    return [f"model.layers.{number}.{name}" for number in range(4) for name in names]


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


FORMS = [
    (None, (2, 2, 2, 2)),
    ({"quant_method": "fp8", "modules_to_not_convert": each_layer("mlp.gate", "self_attn.q_norm")}, (1,) * 4),
    (compressed(num_bits=8, type="float"), (1,) * 4),
    ({"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn", "*.mlp.router"]}, (2, *[MXFP4] * 3)),
    ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0.self_attn*"]}, (NVFP4,) * 4),
    (
        {"quant_algo": "NVFP4", "ignore": each_layer("self_attn*", "mlp.shared_experts*")},
        (2, NVFP4, 2, NVFP4),
    ),
    (
        compressed(num_bits=4, type="int", group_size=32) | {"ignore": ["re:.*attn.*", r"re:.*mlp\.up_proj"]},
        (2, 2, 0.5625, 0.5625),
    ),
    ({"quant_method": "awq", "bits": 4, "group_size": 128}, (0.515625,) * 4),
    (
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {name: {"quant_algo": "W4A16_NVFP4"} for name in each_layer("ffn.experts")}
            | {name: {"quant_algo": "MXFP8"} for name in each_layer("attn.q_proj")},
        },
        (1, 2, 2, NVFP4),
    ),
]


@pytest.mark.parametrize(("settings", "sizes"), FORMS)
def test_each_part_weighs_what_its_format_takes(settings, sizes):
    model = ModelDimensions(MODEL | {"quantization_config": settings})
    assert tuple(it.size for it in WeightFormats.stored(model)) == sizes
    counts = 4 * ATTENTION, MLP, 3 * (EXPERT + 64 * 8), 3 * 8 * EXPERT
    layers = sum(count * size for count, size in zip(counts, sizes, strict=True))
    assert stored_weight_bytes(model) == layers + 2 * EMBEDDINGS


@pytest.mark.parametrize("changes", [{"quantization_config": {"quant_method": "new"}}, {"hidden_size": None}])
def test_an_unknown_method_or_architecture_has_no_size(changes):
    assert stored_weight_bytes(ModelConfig(MODEL | changes)) is None


def test_any_value_in_any_setting_gives_a_size_within_16_bits_or_none():
    rng, widest = random.Random(0), stored_weight_bytes(ModelConfig(MODEL))
    values = [None, True, -1, 0, 4, 2.5, 10**400, "", "x", [], [[]], {}, {"a": 1}, {"a": {"weights": 1}}]
    sizes = set()
    for _ in range(500):
        settings = rng.choice(FORMS[1:])[0]
        changed = settings | {rng.choice([*settings, "ignore", "config_groups"]): rng.choice(values)}
        sizes.add(stored_weight_bytes(ModelConfig(MODEL | {"quantization_config": changed})))
    assert None in sizes and all(widest / 4 < it <= widest for it in sizes - {None})
