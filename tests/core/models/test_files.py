import json
import os
import shutil
import subprocess
import sys

import pytest

from support.processes import SMOL, free_port
from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.files import fetch_model, weight_files
from tercet_core.settings.process import ModelSettings

FETCH = """
import sys
from tercet_core.errors import TercetError
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings
try:
    print(fetch_model(ModelSettings(name="m", source=sys.argv[1]), weights=True))
except TercetError as error:
    print(error)
"""


def fetch_with(source, **env):
    """In a process of its own, because the hub's client reads its environment on import."""
    own = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    env = {**own, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **{n: str(v) for n, v in env.items()}}
    done = subprocess.run([sys.executable, "-c", FETCH, source], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (line,) = done.stdout.splitlines()
    return line


def test_a_cached_model_needs_no_hub():
    folder = fetch_model(SMOL, weights=True)
    assert fetch_with(SMOL.source, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}") == str(folder)


def test_a_cached_model_is_found_without_importing_the_hubs_client():
    folder = fetch_model(SMOL, weights=True)
    script = FETCH + "print('huggingface_hub.file_download' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, SMOL.source], capture_output=True, text=True)
    assert done.stdout.split() == [str(folder), "False"]


def test_the_cache_answers_only_for_the_name_and_revision_that_it_holds(monkeypatch):
    folder = fetch_model(SMOL, weights=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch_model(SMOL.model_copy(update={"revision": folder.name}), weights=True) == folder
    for other in ({"revision": "b" * 40}, {"revision": "v2"}, {"source": SMOL.source.replace("/", "--")}):
        with pytest.raises(ModelNotFoundError):
            fetch_model(SMOL.model_copy(update=other), weights=True)


@pytest.mark.parametrize("lost", ["snapshots/*/tokenizer_config.json", "refs/main", "trees/*"])
def test_a_cache_needs_its_files_and_its_branch_but_no_listing(tmp_path, lost):
    folder = fetch_model(SMOL, weights=True)
    copy = tmp_path / folder.parents[1].name
    shutil.copytree(folder.parents[1], copy, symlinks=True, copy_function=os.symlink)
    for path in copy.glob(lost):
        path.unlink()
    found = fetch_with(SMOL.source, HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=1)
    assert (found == str(copy / "snapshots" / folder.name)) == (lost == "trees/*")


def test_a_cache_need_not_hold_a_file_that_the_model_is_known_to_lack(tmp_path):
    folder = fetch_model(SMOL, weights=True)
    copy = tmp_path / folder.parents[1].name
    shutil.copytree(folder.parents[1], copy, symlinks=True, copy_function=os.symlink)
    for path in (*copy.glob("trees/*"), *copy.glob("snapshots/*/tokenizer_config.json")):
        path.unlink()
    (copy / ".no_exist" / folder.name).mkdir(parents=True, exist_ok=True)
    (copy / ".no_exist" / folder.name / "tokenizer_config.json").touch()
    found = fetch_with(SMOL.source, HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=1)
    assert found == str(copy / "snapshots" / folder.name)


def test_no_network_and_offline_mode_are_told_apart(tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_CACHE": tmp_path}
    assert "check the network" in fetch_with("owner/name", **env)
    assert "HF_HUB_OFFLINE is set" in fetch_with("owner/name", HF_HUB_OFFLINE=1, **env)


def test_a_folder_must_exist_and_hold_a_model(tmp_path):
    with pytest.raises(ModelNotFoundError, match="does not exist"):
        fetch_model(ModelSettings(name="m", source=str(tmp_path / "missing")), weights=False)
    with pytest.raises(ModelNotFoundError, match=r"no config\.json"):
        fetch_model(ModelSettings(name="m", source=str(tmp_path)), weights=False)
    with pytest.raises(UnsupportedModelError, match="only safetensors"):
        weight_files(tmp_path)


@pytest.mark.parametrize("shard", ["missing.safetensors", "../outside.safetensors"])
def test_an_index_names_only_files_beside_it(tmp_path, shard):
    (tmp_path / "outside.safetensors").touch()
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(UnsupportedModelError, match="not a file in"):
        weight_files(folder)


@pytest.mark.parametrize("source", ["~no-such-user/model", "~models", "~/no-such-model", "./none", "a/b/c"])
def test_any_path_that_leads_nowhere_is_a_missing_folder(source):
    with pytest.raises(ModelNotFoundError, match="does not exist"):
        fetch_model(ModelSettings(name="m", source=source), weights=False)


def test_a_models_web_page_is_not_taken_for_a_folder():
    with pytest.raises(ModelNotFoundError, match="is a URL of another kind; give a hub id"):
        fetch_model(ModelSettings(name="m", source="https://hub.invalid/owner/name"), weights=False)
