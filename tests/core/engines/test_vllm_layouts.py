"""Replicas of several pods: their arguments, and the layouts that are refused."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.vllm_pools import vllm_manifest
from tercet_core.engines.driver import ModelFacts, WorkerPlacement
from tercet_core.engines.registry import enabled_drivers, validate_workers
from tercet_core.engines.vllm.arguments import read_arguments
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.models.config import ModelConfig
from tercet_core.resources.accelerator import builtin_accelerators

NODE = {"accelerator": "nvidia-h200", "devices": 8}
ALONE = {"replicas": 0}
DENSE = Checkpoint(heads=64, kv_heads=8, layers=80, dense=True, stored_bytes=141 * 10**9)
LATENT = Checkpoint(heads=128, layers=61, dense=False, stored_bytes=689 * 10**9, quantization="fp8")
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def decode_command(checkpoint=None, older_pods=False, **spec):
    pool = parse_pool(vllm_manifest(**spec))
    validate_workers(pool, builtin_accelerators(), [None])
    drivers = enabled_drivers(pool, builtin_accelerators())
    for driver in drivers if checkpoint else ():
        driver.validate_checkpoint(checkpoint)
    plugins, facts = None if older_pods else Path("/plugins"), ModelFacts(checkpoint=checkpoint)
    where = {"plugin_dir": plugins, "runtime_prefix": "/tmp/", "older_pods": older_pods}
    return drivers[-1].command(WorkerPlacement("0.0.0.0", 8000, model_facts=facts, **where), [None])


def options(checkpoint=None, **spec):
    return read_arguments(decode_command(checkpoint, **spec).args)


def sized(nodes=1, devices=8, **parallelism):
    return NODE | {"nodes": nodes, "devices": devices} | ({"parallelism": parallelism} if parallelism else {})


def args(*items):
    return {"vllm": {"args": list(items)}}


def test_nodes_and_parallelism_reach_the_server():
    found = options(LATENT, prefill=sized(2), decode=sized(2, tensor=8, data=2, expert=True))
    wanted = {"--nnodes": 2, "--tensor-parallel-size": 8, "--data-parallel-size": 2}
    assert found.items() >= (wanted | {"--enable-expert-parallel": True}).items()
    assert options(prefill=ALONE, decode=sized(2))["--tensor-parallel-size"] == 16
    assert "--nnodes" not in options(prefill=ALONE, decode=sized(data=2))


@pytest.mark.parametrize(
    ("checkpoint", "spec", "words"),
    [
        (None, {"decode": sized(1, 16)}, "decode.devices: is 16, but a node of nvidia-h200 has 8; "),
        (None, {"decode": sized(1, 12)}, "set devices: 6 and nodes: 2"),
        (None, {"decode": sized(2, 16)}, "set devices: 8 and nodes: 4"),
        (None, {"decode": sized(2, 3, data=3)}, "cannot share 3 data-parallel engines equally"),
        (None, {"decode": sized(2) | args("-tp=3")}, "cannot share 3 ranks equally"),
        (None, {"decode": sized(data=2) | args("-tp=4")}, "both give sizes"),
        (None, {"decode": sized(2) | args("--master_addr=a")}, "--master-addr cannot be given with nodes"),
        (None, {"decode": sized(2) | {"kvCache": {"warm": {"size": "1Gi"}}}}, "they must be in one pod"),
        (None, {"prefill": sized(), "decode": sized(2, pipeline=2)}, "NIXL allows only tensor or data there"),
        (None, {"prefill": sized(2, pipeline=2), "decode": sized()}, "pulls KV only from a single stage"),
        (None, {"prefill": sized(), "decode": sized() | args("-tp=4", "-pcp=2")}, "NIXL allows only tensor"),
        (
            DENSE,
            {"decode": sized(3)},
            "decode.nodes: gives tensor size 24, which cannot split the model's 64",
        ),
        (DENSE, {"decode": sized(1, 6)}, "use parallelism: {tensor: 2, data: 3}"),
        (Checkpoint(heads=24, kv_heads=4), {"decode": sized(1, 6)}, "24 heads and 4 KV heads"),
        (Checkpoint(layers=4), {"decode": sized(pipeline=8)}, "the model has 4 layers"),
        (DENSE, {"decode": sized(expert=True)}, "the model has no experts"),
        (DENSE, {"prefill": sized(2), "decode": sized()}, "prefill.nodes: gives tensor size 16, above both"),
        (
            LATENT,
            {"decode": sized(1, 4)},
            "642 GiB, and 4 x nvidia-h200 has 564 GiB; raise devices x nodes to 5",
        ),
        (LATENT, {"decode": sized() | {"accelerator": "nvidia-h100"}}, "raise devices x nodes to 9"),
        (DENSE, {"decode": sized(data=8) | {"accelerator": "nvidia-h100"}}, "lower parallelism.data"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_what_to_change(checkpoint, spec, words):
    with pytest.raises(ManifestError, match=re.escape(words)):
        decode_command(checkpoint, **{"prefill": ALONE} | spec)


@pytest.mark.parametrize(
    ("checkpoint", "spec"),
    [
        (DENSE, {"prefill": sized(), "decode": sized(2)}),
        (DENSE, {"prefill": sized(2), "decode": sized(2)}),
        (DENSE, {"decode": sized(1, 1) | {"accelerator": "nvidia-h100"}, "model": {"weights": "fp8"}}),
        (LATENT, {"prefill": sized(2), "decode": sized(2, tensor=1, data=16, expert=True)}),
        (LATENT, {"decode": sized(1, 1) | args("--cpu-offload-gb=600")}),
        (LATENT, {"prefill": sized(1, 16) | ALONE, "decode": sized()}),
        (Checkpoint(), {"decode": sized(3)}),
    ],
)
def test_a_layout_that_can_work_is_not_refused(checkpoint, spec):
    assert decode_command(checkpoint, **{"prefill": ALONE} | spec).args[0] == "serve"


@seeded
@given(st.integers(1, 8), st.integers(1, 6), st.integers(1, 4), st.integers(1, 12))
def test_an_accepted_layout_gives_each_device_one_rank_and_no_two_ports_collide(
    devices, nodes, pipeline, data
):
    role = sized(nodes, devices, pipeline=pipeline, data=data)
    try:
        command = decode_command(prefill=ALONE, decode=role)
    except ManifestError:
        assert devices * nodes % (pipeline * data) or (data % nodes and nodes % data)
        return
    found = read_arguments(command.args)
    assert found["--tensor-parallel-size"] * pipeline * data == devices * nodes
    first = int(command.env["VLLM_NIXL_SIDE_CHANNEL_PORT"])
    named = [found.get("--master-port"), found.get("--data-parallel-rpc-port")]
    ports = [
        *range(first, first + data),
        *filter(None, named),
        int(command.env.get("TERCET_LAUNCHER_PORT", 0)),
    ]
    assert len(set(ports)) == len(ports)


@pytest.mark.parametrize(
    ("stored", "image", "method"),
    [
        (None, "vllm:v0.35.0", "fp8_per_tensor"),
        (None, "vllm:v0.17.0", "fp8"),
        ("fp8", "vllm:v0.35.0", None),
        ("compressed-tensors", "vllm:v0.35.0", None),
    ],
)
def test_fp8_quantises_only_a_checkpoint_that_is_not_quantised(stored, image, method):
    spec = {"model": {"weights": "fp8"}, "prefill": ALONE, "decode": NODE | {"image": image}}
    assert options(Checkpoint(quantization=stored), **spec).get("--quantization") == method


def test_prefill_may_have_stages_if_it_pushes_its_kv():
    push = {"transfer": {"kv_connector": "NixlPushConnector"}}
    found = options(prefill=sized(2, pipeline=2), decode=sized(), vllm=push)
    assert found["--kv-transfer-config"]["kv_connector"] == "NixlPushConnector"


def test_a_server_with_no_peer_needs_no_nixl():
    assert "--kv-transfer-config" not in options(prefill=ALONE)
    assert "--kv-transfer-config" not in options(prefill=ALONE, decode=sized(2, pipeline=2))
    assert "--kv-transfer-config" in options(prefill={"autoscale": {"min": 0, "max": 1}})
    own = {"transfer": {"kv_connector": "LMCacheConnectorV1"}}
    assert options(prefill=ALONE, vllm=own)["--kv-transfer-config"]["kv_connector"] == "LMCacheConnectorV1"


@pytest.mark.parametrize("role", [{}, {"devices": 2}, {"threads": 3}])
def test_no_cpu_server_chooses_its_cores(role):
    command = decode_command(decode=role)
    assert command.env["VLLM_CPU_OMP_THREADS_BIND"] == "nobind"
    assert read_arguments(command.args)["--kv-transfer-config"]["kv_connector_module_path"]


def test_a_server_may_load_for_as_long_as_its_pod_may_start():
    assert decode_command().env["VLLM_ENGINE_READY_TIMEOUT_S"] == "3600"


def test_older_pods_keep_their_command():
    spec = {"model": {"weights": "fp8"}, "prefill": ALONE}
    command = decode_command(Checkpoint(quantization="fp8"), older_pods=True, **spec)
    found = read_arguments(command.args)
    assert found["--quantization"] == "fp8" and "tercet_vllm" not in json.dumps(found["--kv-transfer-config"])
    assert command.env.keys() == {"VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_NIXL_SIDE_CHANNEL_PORT"}


@pytest.mark.parametrize(
    ("fields", "facts"),
    [
        ({"num_key_value_heads": 2}, {"kv_heads": 2, "dense": True}),
        ({"text_config": {"num_local_experts": 4}}, {"kv_heads": 8, "dense": False}),
        ({"ffn_config": {"moe_top_k": 2}}, {"dense": False}),
        ({"kv_lora_rank": 512}, {"kv_heads": None}),
        ({"num_attention_heads": "many"}, {"heads": None, "kv_heads": None, "layers": 2}),
    ],
)
def test_a_checkpoint_states_only_what_its_config_does(fields, facts):
    config = ModelConfig({"num_attention_heads": 8, "num_hidden_layers": 2} | fields)
    assert Checkpoint.of(config).model_dump().items() >= facts.items()
