"""The manual's manifests are valid, its commands exist, and its requests work on a real pool."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml
from typer.main import get_command

from support.manual import PAGES, ROOT, blocks
from support.up import Up
from tercet.common.manifests import load_classes, load_manifest, render_manifest
from tercet.local.up import DEMO
from tercet.main import app

ADDRESS = "http://127.0.0.1:8000"
TOUR = ROOT / "docs/getting-started.md"
FILES = sorted(path for folder in ("examples", "classes") for path in ROOT.glob(f"deploy/{folder}/*.yaml"))


def check_manifest(file):
    if "InferencePool" in {document["kind"] for document in yaml.safe_load_all(file.read_text())}:
        assert "Deployment" in render_manifest(load_manifest(file), "tercet:test", "default")
    else:
        assert yaml.safe_load(file.read_text())["metadata"]["name"] in load_classes(file)


def within_a_pool(fragment):
    pool = yaml.safe_load(DEMO.read_text())
    pool["spec"] |= fragment.get("spec", fragment)
    if "vllm" in pool["spec"]:
        pool["spec"]["engine"] = "vllm"
    return pool


@pytest.mark.parametrize("file", FILES, ids=lambda path: path.name)
def test_an_example_file_is_valid(file):
    check_manifest(file)


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_a_manifest_or_a_part_of_one_is_valid(block, tmp_path):
    document = yaml.safe_load(block.text)
    schema = json.loads((ROOT / "charts/tercet/values.schema.json").read_text())
    if set(document) == {"monitoring"}:
        jsonschema.validate(document, schema)
    else:
        file = tmp_path / "pool.yaml"
        file.write_text(yaml.safe_dump(document if "kind" in document else within_a_pool(document)))
        check_manifest(file)


@pytest.mark.parametrize("block", blocks("sh", "console"), ids=str)
def test_commands_take_the_arguments_that_are_shown(block):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in block.commands():
        if words[0] == "make":
            assert words[1] in targets
        elif words[0] == "tercet":
            command, arguments = get_command(app), [word for word in words[1:] if word != "&"]
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            command.parse_args(typer.Context(command), arguments)
        files = [word for word in words if re.match(r"(charts|deploy|scripts|tests)/", word)]
        assert [file for file in files if not (ROOT / file).exists()] == []


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    """The pool of the manual's first page, and the folder that its reader works in."""
    folder = tmp_path_factory.mktemp("tour")
    (folder / "pool.yaml").write_text(blocks("yaml", pages=[TOUR])[0].text)
    with Up("pool.yaml", "--state-dir", "state", cwd=folder) as up:
        up.wait_ready()

        def run(*words):
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            result = subprocess.run(
                [word.replace(ADDRESS, up.url) for word in words],
                cwd=folder,
                env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, f"{shlex.join(words)}\n{result.stderr}"
            return result.stdout

        yield run


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks("python", pages=[page])], ids=lambda it: it.name
)
def test_a_pages_python_runs(page, tour):
    program = "\n".join(block.text for block in blocks("python", pages=[page]))
    assert tour(sys.executable, "-c", program).strip()


def test_the_first_pages_commands_run(tour):
    shown = [words for block in blocks("sh", pages=[TOUR]) for words in block.commands()]
    curl, bench, plan = (tour(*words) for words in shown if words[0] in ("curl", "tercet"))
    assert json.loads(curl)["choices"][0]["message"]["content"]
    assert "TTFT" in bench
    assert "nvidia" in plan
    assert "is valid" in tour("tercet", "validate", "plan/pool.yaml")


@pytest.mark.parametrize("block", [it for it in blocks("console") if it.text.startswith("$ tercet")], ids=str)
def test_a_command_prints_what_is_shown(block, tour):
    (words,) = block.commands()
    assert tour(*words) == block.text.partition("\n")[2]
