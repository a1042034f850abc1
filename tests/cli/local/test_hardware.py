"""Manifests for hardware that this machine may lack."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from support.up import Up
from tercet.common.manifests import load_manifest, render_manifest
from tercet.local import hardware
from tercet.local.hardware import on_cpu, require_hardware
from tercet_core.errors import MissingBackendError, TercetError
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.render.pool import render_pool

MIXED = Path(__file__).parents[3] / "deploy/examples/gpu-prefill-rdu-decode.yaml"
TWO_GPUS = "printf 'GPU 0: A (UUID: a)\\n  MIG 1g.10gb Device 0: (UUID: m)\\nGPU 1: A (UUID: b)\\n'"


def tercet(*arguments, **env):
    command = [sys.executable, "-m", "tercet", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)


def read(file):
    manifest = load_manifest(file, local=True)
    return manifest.pools[0], manifest.accelerators


def test_each_role_of_the_example_asks_for_its_own_hardware():
    objects = yaml.safe_load_all(render_manifest(load_manifest(MIXED), "tercet:1", "default"))
    pods = {
        o["metadata"]["name"]: o["spec"]["template"]["spec"] for o in objects if o["kind"] == "Deployment"
    }
    assert {name: pod["containers"][0]["resources"].get("limits") for name, pod in pods.items()} == {
        "mixed-prefill": {"nvidia.com/gpu": 1},
        "mixed-decode": {"sambanova.ai/rdu": 16},
        "mixed-tools": None,
        "mixed-gateway": None,
    }
    xeon = builtin_accelerators()["intel-xeon-6"].spec.scheduling
    assert pods["mixed-gateway"]["nodeSelector"] == pods["mixed-tools"]["nodeSelector"] == xeon.node_selector


def test_validate_refuses_an_rdu_with_no_image_but_only_advises_on_a_gpu(manifest):
    refused = tercet("validate", manifest(decode={"accelerator": "sambanova-sn50"}))
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "pool.yaml:7: spec.decode.accelerator: sambanova-sn50 needs its vendor's image" in refused.stderr
    advised = tercet("validate", manifest(decode={"accelerator": "nvidia-b200"}))
    assert (advised.returncode, advised.stdout) == (0, "InferencePool test is valid\n")
    assert advised.stderr.startswith("note: test: decode on nvidia-b200 needs PyTorch")


def test_up_names_all_missing_hardware_in_one_line_before_it_looks_for_the_model(manifest):
    roles = {"prefill": {"accelerator": "nvidia-h100"}, "decode": {"accelerator": "sambanova-sn40l"}}
    result = tercet("up", manifest("/absent", **roles), CUDA_VISIBLE_DEVICES="")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(words in line for words in ("nvidia-h100 for prefill", "sambanova-sn40l for decode", "--cpu"))


@pytest.mark.usefixtures("smol_folder")
def test_with_cpu_the_example_serves():
    with Up(MIXED, "--cpu") as up:
        up.wait_ready()
        request = {"model": "smol", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        reply = httpx.post(f"{up.url}/v1/completions", json=request, timeout=60, trust_env=False)
        assert "Paris" in reply.json()["choices"][0]["text"]


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
@pytest.mark.parametrize("name", builtin_accelerators())
def test_every_class_can_be_moved_to_the_cpu(manifest, name, engine):
    devices = 4 if builtin_accelerators()[name].spec.scheduling.resource_name else 1
    role = {
        "accelerator": name,
        "devices": devices if engine == "vllm" else 1,
        "image": "some:1",
        "replicas": 2,
    }
    role["kvCache"] = {"hot": {"size": "40Gi"}}
    pool, classes = read(manifest(engine=engine, prefill=role, decode=role))
    moved = on_cpu(pool, classes)
    require_hardware(moved, classes)
    for spec in (moved.spec.prefill, moved.spec.decode):
        assert (spec.accelerator, spec.devices, spec.replicas) == ("cpu", 1, 2)
        assert spec.kv_cache.hot.size == (None if devices > 1 else "40Gi")


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
def test_a_pool_with_a_warm_tier_is_still_valid_on_the_cpu(manifest, engine):
    role = {"accelerator": "nvidia-h100", "kvCache": {"warm": {"size": "1Gi"}}}
    pool, classes = read(manifest(engine=engine, prefill=role, decode=role))
    moved = on_cpu(pool, classes)
    render_pool(moved, classes, "tercet:1")
    assert (moved.spec.decode.kv_cache.warm is None) == (engine == "vllm")


def test_vllm_settings_for_other_hardware_are_left_behind(manifest):
    file = manifest(
        engine="vllm",
        models=[{"name": "m", "source": "a/b", "weights": "fp8"}],
        vllm={"args": ["--trust-remote-code"], "checkPair": False, "transfer": {"kv_buffer_device": "cuda"}},
        prefill={"accelerator": "nvidia-h200", "vllm": {"blockSize": 64}},
        decode={"accelerator": "sambanova-sn40l", "vllm": {"transfer": {"kv_buffer_device": "rdu"}}},
    )
    spec = on_cpu(*read(file)).spec
    assert (spec.models[0].weights, spec.vllm.args) == ("auto", ["--trust-remote-code"])
    assert spec.vllm.transfer is spec.prefill.vllm is spec.decode.vllm is None


def test_a_xeon_is_any_cpu_and_a_role_with_no_workers_needs_nothing(manifest):
    file = manifest(
        prefill={"accelerator": "sambanova-sn50", "replicas": 0}, decode={"accelerator": "intel-xeon-6"}
    )
    assert require_hardware(*read(file)) is None


@pytest.mark.parametrize(
    ("driver", "visible", "error"),
    [
        (TWO_GPUS, None, None),
        (TWO_GPUS, "1,0", None),
        (TWO_GPUS, "1", "2 NVIDIA GPUs wanted, 1 found"),
        (TWO_GPUS, "-1,0", "no NVIDIA GPU found"),
        (TWO_GPUS, "", "no NVIDIA GPU found"),
        ("echo cannot reach the driver; exit 9", None, "no NVIDIA GPU found"),
    ],
)
@pytest.mark.parametrize("size", ["devices", "nodes"])
def test_gpus_are_counted_as_cuda_would(manifest, tmp_path, monkeypatch, driver, visible, error, size):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{driver}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    role = {"accelerator": "nvidia-h200", size: 2}
    pool, classes = read(manifest(engine="vllm", prefill=role, decode=role))
    if error:
        with pytest.raises(TercetError, match=error):
            require_hardware(pool, classes)
    else:
        assert require_hardware(pool, classes) is None


def test_without_pytorch_up_says_what_to_install(manifest, monkeypatch):
    monkeypatch.setattr(hardware, "find_spec", lambda _: None)
    with pytest.raises(MissingBackendError, match=r"install tercet\[torch\]"):
        require_hardware(*read(manifest(decode={"accelerator": "cpu-torch"})))
