"""Nothing in a model's folder is run, whatever its files ask for."""

import json
import pickle

import httpx
import pytest

from support.checkpoints import write_checkpoint
from support.processes import running_pool, worker
from tercet_core.settings.process import ModelSettings


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.fixture
def model(tmp_path):
    folder, sprung = write_checkpoint(tmp_path / "model"), tmp_path / "sprung"
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung)))
    (folder / "custom.py").write_text(f"open({str(sprung)!r}, 'w')")
    for name in ("config.json", "tokenizer_config.json"):
        classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"), "custom.Thing")
        (folder / name).write_text(
            json.dumps(json.loads((folder / name).read_text()) | {"auto_map": classes})
        )
    yield folder
    assert not sprung.exists()


def test_a_model_with_code_and_a_pickle_is_served_from_its_safetensors(model):
    with running_pool([ModelSettings(name="m", source=str(model))], prefill=0) as pool:
        body = {"model": "m", "prompt": "a", "max_tokens": 1}
        assert httpx.post(f"{pool.gateway.url}/v1/completions", json=body, trust_env=False).is_success


def test_a_model_with_only_a_pickle_is_refused(model):
    (model / "model.safetensors").unlink()
    with worker("decode", [ModelSettings(name="m", source=str(model))]) as decode:
        assert decode.popen.wait(60) != 0
        assert "safetensors" in decode.log()
