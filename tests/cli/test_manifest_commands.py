"""`tercet validate` and `tercet render`, as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tercet.common.arguments import UsageError
from tercet.common.manifests import load_manifest, render_manifest
from tercet.local.up import DEMO
from tercet_core.errors import ManifestError

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "deploy/examples"


def tercet(*arguments, stdin="", python=()):
    command = [sys.executable, *python, "-m", "tercet", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=60)


def imported(result):
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_renders(example):
    objects = yaml.safe_load_all(render_manifest(load_manifest(example), "tercet:test", "default"))
    workloads = (obj for obj in objects if obj["kind"] in ("Deployment", "StatefulSet"))
    roles = [obj["metadata"]["labels"]["tercet.dev/role"] for obj in workloads]
    tools = ["tools"] if "\n  tools:" in example.read_text() else []
    assert sorted(roles) == ["decode", "gateway", "prefill", *tools]


def test_the_demo_example_is_the_built_in_pool():
    assert (EXAMPLES / "demo.yaml").read_text() == DEMO.read_text()


def test_validate_names_the_pools():
    result = tercet("validate", DEMO)
    assert (result.returncode, result.stdout, result.stderr) == (0, "InferencePool demo is valid\n", "")


@pytest.mark.parametrize("command", ["validate", "render", "up"])
def test_a_mistake_is_one_line_and_no_output(command, tmp_path):
    file = tmp_path / "my pool.yaml"
    file.write_text(DEMO.read_text() + "  decode: {replica: 2}\n")
    result = tercet(command, file)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == f"error: {file}:10: spec.decode.replica: unknown field; did you mean replicas?\n"


def test_a_pod_template_that_cannot_be_merged_is_a_mistake(tmp_path):
    file = tmp_path / "pool.yaml"
    file.write_text(
        DEMO.read_text() + "  decode:\n    podTemplate:\n      spec: {containers: [{image: x}]}\n"
    )
    with pytest.raises(
        ManifestError, match=re.escape("pool.yaml:12: spec.decode.podTemplate.spec.containers[0]")
    ):
        load_manifest(file)


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_a_file_that_cannot_be_opened_is_named(name, tmp_path):
    with pytest.raises(ManifestError, match=re.escape(f"cannot read {tmp_path / name}: ")):
        load_manifest(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "hinted"), [("Qwen/Qwen2.5-7B", True), ("pools/a.yaml", False), ("a", False)]
)
def test_a_model_given_for_a_manifest_gets_a_hint(name, hinted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ManifestError) as raised:
        load_manifest(Path(name))
    assert (f"`source: {name}`" in str(raised.value)) == hinted


def test_render_depends_only_on_the_pool():
    example = EXAMPLES / "tuned.yaml"
    exported = yaml.safe_load(example.read_text())
    exported["metadata"] |= {"namespace": "default", "uid": "1-2", "annotations": {"note": "x"}}
    exported["spec"]["decode"]["resources"]["requests"] = {"memory": "3Gi", "cpu": 2}
    secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"default": "sk-private"}}
    first = tercet("render", example)
    second = tercet("render", "-", stdin=yaml.safe_dump_all([secret, exported], sort_keys=False))
    assert first.stdout == second.stdout
    assert "Secret" not in {obj["kind"] for obj in yaml.safe_load_all(first.stdout)}
    assert "tuned-decode" in first.stdout


def test_render_takes_an_image_and_a_namespace():
    objects = list(yaml.safe_load_all(tercet("render", DEMO, "--image", "own:1", "-n", "team").stdout))
    assert {obj["metadata"]["namespace"] for obj in objects} == {"team"}
    pods = [obj["spec"]["template"]["spec"] for obj in objects if obj["kind"] == "Deployment"]
    assert {pod["containers"][0]["image"] for pod in pods} == {"own:1"}
    with pytest.raises(UsageError, match="--namespace: 'My Team' is not valid"):
        render_manifest(load_manifest(DEMO), "own:1", "My Team")


def test_commands_import_only_what_they_need():
    clients = {"kopf", "kubernetes", "huggingface_hub", "grpc", "aiohttp", "numpy"}
    for_help = imported(tercet("--help", python=["-X", "importtime"]))
    assert "typer" in for_help
    assert not for_help & {*clients, "pydantic", "yaml", "rich", "asyncio"}
    assert not imported(tercet("render", DEMO, python=["-X", "importtime"])) & clients
