"""The planner's arithmetic, against published sizes, real checkpoints and laws that it must obey."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.plan import predict as prediction
from tercet.plan.devices import device_of
from tercet.plan.layout import CandidateLayout, RoleLayout
from tercet.plan.models import load_model
from tercet.plan.presets import PRESETS
from tercet.plan.replica import Replica
from tercet.plan.steady import Load
from tercet.plan.windows import WindowedCost
from tercet_core.errors import NotEnoughMemoryError, UnsupportedModelError
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.resources.accelerator import builtin_accelerators

CLASSES = ["nvidia-h100", "nvidia-h200", "nvidia-b200", "sambanova-sn40l", "sambanova-sn50"]
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def replica(model="llama-3.1-70b", device="nvidia-h100", count=8, weights="fp8", kv="bf16", engine=""):
    architecture = load_model(model).config
    return Replica.of(architecture, device_of(builtin_accelerators()[device]), count, weights, kv, engine)


def predict(it, prompt, output, users):
    return prediction.predict(CandidateLayout(RoleLayout(it, 1)), Load(prompt, output, users))


@pytest.mark.parametrize(
    ("name", "billions", "kv_bytes"),
    [
        ("llama-3.1-8b", 8.03, 131_072),
        ("llama-3.1-70b", 70.55, 327_680),
        ("llama-3.1-405b", 405.85, 516_096),
        ("deepseek-r1", 671, 70_272),
    ],
)
def test_presets_have_their_published_sizes(name, billions, kv_bytes):
    it = replica(name)
    assert (it.model.parameters / 1e9, it.sent_bytes.per_token) == (
        pytest.approx(billions, rel=0.001),
        kv_bytes,
    )


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "phi", "apertus", "gpt_oss"),
        *("llama4_text", "glm_moe_dsa", "mimo_v2_flash", "gemma4_unified_text"),
        *("qwen3_next", "qwen3_5_moe_text", "qwen3_5_text", "kimi_linear", "nemotron_h", "deepseek_v4"),
    ],
)
def test_parameters_are_those_that_transformers_makes(family):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=6)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert ModelDimensions(config.to_dict()).parameters == pytest.approx(real, rel=0.001)


@pytest.mark.parametrize("preset", ["llama-3.1-8b", "deepseek-r1"])
def test_any_value_in_any_field_gives_a_model_or_a_refusal(preset):
    config, refusals = PRESETS[preset][1], 0
    for key, value in itertools.product(
        [*config, "layer_types", "text_config"], [None, 0, -1, 1.5, "a", [1], {}]
    ):
        try:
            assert ModelDimensions(config | {key: value}).parameters > 0
        except UnsupportedModelError:
            refusals += 1
    assert refusals


@pytest.mark.parametrize(
    ("name", "weights", "billions", "gigabytes"),
    [
        ("gpt-oss-120b", "fp4", 117, 65),
        ("kimi-k2.5", "int4", 1026, 595),
        ("minimax-m2.5", "fp8", 229, 230),
        ("glm-5", "bf16", 744, 1488),
        ("qwen3-235b-a22b", "bf16", 235, 470),
        ("qwen3.5-397b-a17b", "bf16", 397, 794),
    ],
)
def test_presets_with_experts_weigh_what_their_checkpoints_do(name, weights, billions, gigabytes):
    it = replica(name, weights=load_model(name).stored_as)
    assert it.weights == weights
    assert (it.model.parameters, it.weight_bytes) == pytest.approx(
        (billions * 1e9, gigabytes * 1e9), rel=0.005
    )


def test_four_bits_narrow_a_whole_dense_model_but_only_the_experts_of_another():
    dense, sparse = (replica(name, weights="fp4") for name in ("llama-3.1-70b", "deepseek-r1"))
    assert [it.name for it in dense.formats] == ["fp4"] * 4
    assert [it.name for it in sparse.formats] == ["bf16", "bf16", "bf16", "fp4"]


def test_groups_copy_all_but_the_experts_and_hold_a_latent_once():
    whole = replica("deepseek-r1", "nvidia-h200", 16)
    groups = replace(whole, data=16)
    copied = whole.weight_bytes - whole.model.experts.routed_parameters
    assert groups.weight_bytes == whole.weight_bytes + 15 * copied
    assert groups.held_bytes.per_token == 70_272 and groups.sequences(8000) > 10 * whole.sequences(8000)
    assert groups.step(1, 8000).weights > whole.step(1, 8000).weights
    assert groups.step(512, 8000).seconds < whole.step(512, 8000).seconds


def test_groups_of_a_dense_model_decode_as_separate_replicas_do():
    assert replace(replica(count=8), data=2).step(64, 900) == pytest.approx(replica(count=4).step(32, 900))


@pytest.mark.parametrize("data", [1, 16])
def test_only_a_replica_that_spans_nodes_feels_the_network(data):
    def links(per_node, network):
        it = replace(replica("deepseek-r1", count=16), data=data)
        return (
            replace(it, device=replace(it.device, per_node=per_node, network_link=network)).step(64, 1).links
        )

    assert links(16, 1e9) == links(16, 50e9) < links(8, 50e9) < links(8, 1e9)


def test_a_recurrent_state_is_held_read_and_sent_once_whatever_the_length():
    it = replica("qwen3.5-397b-a17b", count=2)
    state, token = 45 * 64 * 128 * 128 * 4, 15 * 2 * 2 * 256 * 2
    assert [it.sent_bytes.of(n) for n in (1, 9000)] == [state + token, state + 9000 * token]
    assert it.context_seconds(9000) / it.context_seconds(1) == pytest.approx(
        1 + 9000 * token / 2 / state, 0.01
    )
    assert it.cached_token_bytes == 4 * token


@settings(seeded, max_examples=60)
@given(
    st.sampled_from(["deepseek-r1", "gpt-oss-120b", "llama-3.1-70b", "qwen3.5-397b-a17b"]),
    st.sampled_from([1, 2, 8]),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.builds(Load, st.integers(1, 30_000), st.integers(2, 4000), st.integers(1, 20_000)),
    st.sampled_from([1e8, 50e9]),
)
def test_a_split_gives_no_more_than_prefill_the_link_and_decode_each_can(model, data, replicas, load, link):
    it = replace(replica(model, "nvidia-b200", weights="fp4"), data=data)
    layout = CandidateLayout.split(*(RoleLayout(it, count) for count in replicas))
    found = prediction.predict(layout, load, link)
    requests = found.tokens_per_second / load.output / 1.001
    assert requests <= replicas[0] / it.prompt_work(load.prompt)
    assert requests <= replicas[0] * link / it.sent_bytes.of(load.prompt)
    assert requests * load.output <= replicas[1] * found.batch / found.tpot
    assert found.batch <= min(found.max_batch, math.ceil(load.users / replicas[1]))
    assert found.ttft > it.prompt_seconds(load.prompt) + it.sent_bytes.of(load.prompt) / link


def test_a_split_names_the_part_that_holds_it_back():
    def limit(load, link=50e9):
        role = RoleLayout(replica(count=2), 1)
        return prediction.predict(CandidateLayout(role, role), Load(*load), link).limits["batch"]

    assert limit((1000, 1000, 4)) == "concurrency"
    assert limit((8000, 10, 64)) == "prefill"
    assert limit((8000, 10, 64), link=1e9) == "the link from prefill to decode"
    assert limit((1000, 30_000, 500)) == "memory capacity"


def test_kv_is_copied_once_there_are_more_devices_than_kv_heads():
    assert replica(count=8).held_bytes.per_token == 327_680
    assert replica(count=16).held_bytes.per_token == 2 * 327_680
    assert replica("deepseek-r1", count=16).held_bytes.per_token == 16 * 70_272
    assert replica("deepseek-r1", "sambanova-sn40l", 16).held_bytes.per_token == 70_272


def changed(preset, **fields):
    it = replica(preset)
    return replace(it, model=ModelDimensions({**it.model.fields, **fields}))


def test_sliding_layers_hold_and_read_only_their_window():
    kinds = ["sliding_attention", "full_attention"] * 40
    full, mixed = replica(), changed("llama-3.1-70b", layer_types=kinds, sliding_window=128)
    assert predict(mixed, 100, 20, 8) == predict(full, 100, 20, 8)
    assert predict(mixed, 9000, 2000, 1).kv_bytes == 327_680 / 2 * (10_000 + 128)
    assert mixed.context_seconds(10_000) == pytest.approx(full.context_seconds((10_000 + 128) / 2))
    assert mixed.sequences(10_000) == pytest.approx(full.sequences((10_000 + 128) / 2))
    assert mixed.kv_tokens == full.kv_tokens < mixed.longest_sequence


def test_sparse_attention_holds_every_token_and_an_index_but_reads_few():
    sparse = changed("deepseek-r1", index_topk=2048, index_n_heads=64, index_head_dim=128)
    assert sparse.sent_bytes.of(100_000) == 100_000 * (70_272 + 61 * 132)
    assert sparse.context_seconds(100_000) < replica("deepseek-r1").context_seconds(100_000) / 5


@seeded
@given(
    st.lists(st.tuples(st.none() | st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(1, 50),
    st.integers(0, 50),
)
def test_a_windowed_cost_is_the_sum_over_layers_and_positions(layers, new, cached):
    def slowly(tokens):
        return sum(each * min(tokens, window or tokens) for window, each in layers)

    cost = WindowedCost(layers)
    assert cost.of(new) == slowly(new)
    assert cost.of_prompt(new, cached) == sum(slowly(cached + at + 0.5) for at in range(new))
    most = cost.most_tokens(slowly(new))
    assert most == pytest.approx(new) if slowly(new + 1) > slowly(new) else most == math.inf


def test_a_small_batch_reads_only_the_experts_that_it_chooses():
    it = replica("deepseek-r1", "nvidia-b200")
    one, all_of_them = (it.step(rows, 0).weights for rows in (1, 10_000))
    assert one / all_of_them == pytest.approx(37 / 671, rel=0.05)


@seeded
@given(
    st.builds(
        replica,
        st.sampled_from(sorted(PRESETS)),
        st.sampled_from(CLASSES),
        st.sampled_from([1, 2, 3, 8, 16, 64]),
        st.sampled_from(["bf16", "fp8", "int8", "fp4", "int4"]),
        st.sampled_from(["auto", "bf16", "fp8"]),
        st.sampled_from(["", "vllm", "sglang"]),
    ),
    st.integers(1, 100_000),
    st.integers(1, 4) | st.integers(1, 20_000),
    st.integers(1, 5000),
)
def test_predictions_obey_the_hardware(it, prompt, output, users):
    try:
        found = predict(it, prompt, output, users)
    except NotEnoughMemoryError as error:
        needed = it.devices_needed(prompt + output)
        assert needed > it.count and f"needs {needed} devices" in str(error)
        assert predict(replace(it, count=needed), prompt, output, 1).batch == 1
        assert replace(it, count=needed - 1).longest_sequence < prompt + output
        return
    assert found.batch == min(users, found.max_batch) >= 1
    assert it.weight_bytes + found.kv_bytes <= it.count * it.device.memory
    read = it.model.common_parameters / 2 if it.weights in ("fp4", "int4") else it.model.common_parameters
    read += 0 if any(layer.picked for layer in it.model.attention) else found.kv_bytes
    assert found.tpot > read / (it.count * it.device.bandwidth)
    peak = it.count * max(it.device.operations.values())
    assert found.ttft > 2 * it.model.common_parameters * prompt / peak
    assert found.tokens_per_second / output * prompt * 2 * it.model.common_parameters < peak
    assert found.tokens_per_second * (output - 1) / output <= found.batch / found.tpot
    assert predict(it, prompt, output, users + 1).tpot >= found.tpot
    faster = replace(it, device=replace(it.device, bandwidth=2 * it.device.bandwidth))
    assert predict(faster, prompt, output, 1).tpot < predict(it, prompt, output, 1).tpot


@pytest.mark.parametrize(
    ("count", "load", "figure", "limit"),
    [
        (2, (100, 100, 1), "tpot", "memory bandwidth, for weights"),
        (2, (30_000, 100, 1), "ttft", "compute"),
        (8, (30_000, 30_000, 32), "tpot", "memory bandwidth, for KV"),
        (8, (8000, 50, 64), "tpot", "other users' prompts"),
        (2, (8000, 1000, 500), "throughput", "memory capacity"),
        (2, (8000, 1000, 500), "ttft", "memory capacity"),
        (32, (1000, 1000, 64), "tpot", "the link between devices"),
    ],
)
def test_what_limits_a_figure_is_named(count, load, figure, limit):
    assert predict(replica(count=count), *load).limits[figure] == limit


def test_an_unknown_engine_gets_the_default_constants():
    assert replica(engine="my-own").constants == replica().constants != replica(engine="vLLM").constants
    assert replica(engine="TensorRT-LLM").constants == replica(engine="trtllm").constants
