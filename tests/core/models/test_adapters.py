"""Reading and fetching LoRA adapters. Real ones, saved by PEFT, are served in tests_vllm."""

import json
import os
import subprocess
import sys
import threading

import pytest

from support.hub import FIRST, REPOSITORY, SECOND, TOKEN, Hub
from tercet_core.errors import TercetError
from tercet_core.models.adapters import fetch_adapter
from tercet_core.models.fetch import FetchedModel, FetchReport, FetchSettings
from tercet_core.settings.process import SETTINGS_VARIABLE, ModelSettings

FILES = ["adapter_config.json", "adapter_model.safetensors"]


def written(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / FILES[0]).write_text(json.dumps({"peft_type": "LORA", "r": 8, "bias": "none"} | config))
    (folder / FILES[1]).write_text("weights")
    return ModelSettings(name="a", source=str(folder))


def test_the_rank_is_the_largest_of_any_module(tmp_path):
    assert fetch_adapter(
        written(tmp_path, modules_to_save=None, rank_pattern={}, init_lora_weights="eva")
    ) == (tmp_path, 8)
    assert fetch_adapter(written(tmp_path, rank_pattern={"q_proj": 40, "v_proj": 2})).rank == 40


@pytest.mark.parametrize(
    ("config", "named"),
    [
        *(({"r": rank}, "from 1 to 512") for rank in (None, 0, 513, "8", True)),
        *(({"rank_pattern": pattern}, "rank_pattern") for pattern in ({"a": 600}, [1])),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora"),
        *(({"init_lora_weights": it}, it) for it in ("pissa_niter_4", "olora", "corda", "loftq")),
        ({"bias": "all"}, "uses bias"),
    ],
)
def test_an_adapter_that_vllm_cannot_apply_is_refused_by_name(tmp_path, config, named):
    with pytest.raises(TercetError, match=named):
        fetch_adapter(written(tmp_path, **config))


def test_pickled_weights_are_not_an_adapter(tmp_path):
    adapter = written(tmp_path)
    (tmp_path / FILES[1]).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(TercetError, match=r"has no adapter_model\.safetensors"):
        fetch_adapter(adapter)


def test_a_pod_copies_the_commit_that_the_job_found_though_the_branch_has_moved(tmp_path):
    written(tmp_path / "hub", r=24)
    (tmp_path / "hub" / "optimizer.pt").write_text("large")
    (copies := tmp_path / "copies").mkdir()

    def fetch(cache, revision=None, **fields):
        adapter = ModelSettings(name="a", source=REPOSITORY, revision=revision)
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(tmp_path / cache),
            "no_proxy": "127.0.0.1",
            SETTINGS_VARIABLE: FetchSettings(models=(), adapters=(adapter,), **fields).to_json(),
        }
        subprocess.run([sys.executable, "-m", "tercet", "fetch", tmp_path / "report"], env=env, check=True)
        return FetchReport.from_json((tmp_path / "report").read_text()).models

    with Hub(tmp_path / "hub") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        assert fetch("job") == (FetchedModel(commit=FIRST, adapter_rank=24),)
        hub.main = SECOND
        fetch("pod", FIRST, copy_to=copies)
        hub.shutdown()
    assert sorted(hub.downloads) == sorted([[FIRST, name] for name in FILES] * 2)
    assert fetch_adapter(ModelSettings(name="a", source=str(copies / "0"))).rank == 24
