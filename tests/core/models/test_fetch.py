"""`tercet fetch`, which a pool's Job runs, as a real process."""

import json
import os
import subprocess
import sys
import threading

import pytest
import transformers

from support.hub import FIRST, REPOSITORY, SECOND, TOKEN, Hub
from support.processes import SMOL
from tercet_core.errors import UnsupportedModelError
from tercet_core.models.fetch import MODELS_PER_JOB, FetchedModel, FetchReport, FetchSettings, fetch_all
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings

CONFIG = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, content in {"config.json": CONFIG, "tokenizer.json": {}, "model.safetensors": "w"}.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture
def hub(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def fetch(tmp_path, hub):
    def run(source, revision=None, *, token=TOKEN, cache=tmp_path / "cache", **settings):
        """What was found, or the exit code and the error."""
        model = ModelSettings(name="m", source=str(source), revision=revision)
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "TERCET_SETTINGS": FetchSettings(models=(model,), **settings).to_json(),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN": token,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-m", "tercet", "fetch", tmp_path / "report"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            return done.returncode, done.stderr.splitlines()[-1]
        return FetchReport.from_json((tmp_path / "report").read_text()).models[0]

    return run


def weights(hub):
    return [commit for commit, name in hub.downloads if name == "model.safetensors"]


def test_weights_come_once_and_only_into_a_cache_that_lasts(fetch, hub):
    assert fetch(REPOSITORY).commit == FIRST
    assert weights(hub) == []
    hub.main = SECOND
    assert fetch(REPOSITORY, weights=True).commit == FIRST
    assert fetch(REPOSITORY, FIRST, weights=True, token="none").commit == FIRST
    assert fetch(REPOSITORY, SECOND, weights=True).commit == SECOND
    assert weights(hub) == [FIRST]  # The second commit has the same weights.


def test_the_real_model_has_its_known_size(fetch):
    snapshot = fetch_model(SMOL, weights=True)
    found = fetch(SMOL.source, weights=True, cache=snapshot.parents[2])
    assert found.commit == snapshot.name
    assert found.size[0] == pytest.approx((snapshot / "model.safetensors").stat().st_size, rel=1e-3)
    assert found.size[1:] == (30 * 2 * 3 * 64 * 2, 8192)


def test_a_folder_has_a_size_and_no_commit(fetch, folder):
    found = fetch(folder, weights=True)
    assert (found.commit, found.size[2], found.buffers.vocabulary_size) == (None, 64, 10)


def test_a_missing_token_is_named(fetch):
    code, error = fetch(REPOSITORY, token="wrong")
    assert code == 3
    assert "HF_TOKEN" in error


def test_an_unknown_family_is_refused_before_its_weights_unless_another_back_end_runs_it(fetch, folder, hub):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": "mamba", "state_size": 16}))
    code, error = fetch(REPOSITORY, weights=True)
    assert (code, weights(hub)) == (4, [])
    assert "mamba" in error
    assert fetch(REPOSITORY, any_family=True) == FetchedModel(commit=FIRST, recurrent=True)


def test_a_model_that_the_pools_back_end_lacks_is_refused_before_its_weights(folder):
    fields = transformers.AutoConfig.for_model("gpt_oss").to_dict()
    (folder / "config.json").write_text(json.dumps(fields))
    models = (ModelSettings(name="m", source=str(folder)),)
    assert fetch_all(FetchSettings(models=models, backends=("torch",))).models[0].size
    with pytest.raises(UnsupportedModelError, match="which the fused back end lacks"):
        fetch_all(FetchSettings(models=models, backends=("fused", "torch"), weights=True))


def test_the_largest_report_fits_a_termination_message():
    largest = FetchedModel(
        commit=FIRST, size=(10**13, 10**8, 2**31), buffers=(9999, 2**22), convert_tokenizer=True
    )
    assert len(FetchReport(models=(largest,) * MODELS_PER_JOB).to_json()) < 4096
