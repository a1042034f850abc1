"""`tercet validate --models` reads each model's files, never its weights, and says what a pool would find."""

import json
import os
import subprocess
import sys
import threading

import pytest

from support.hub import FIRST, REPOSITORY, TOKEN, Hub
from support.vocabularies import write_kimi
from tercet.common.manifests import load_manifest
from tercet.validate import check_models
from tercet_core.errors import TercetError

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}
RECURRENT = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": CONFIG | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2},
}
VLLM = {"engine": "vllm", "vllm": {"image": "vllm"}}


@pytest.fixture
def model(tmp_path):
    def write(config, name="model"):
        (folder := tmp_path / name).mkdir()
        write_kimi(folder)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").write_text("weights")
        return folder

    return write


def test_a_model_on_the_hub_is_described_without_its_weights(model, manifest, tmp_path):
    folder = model(CONFIG)
    (folder / "chat_template.jinja").write_text("{% for it in messages %}{{ it.content }}[EOS]{% endfor %}")
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN": TOKEN,
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-m", "tercet", "validate", "--models", manifest(REPOSITORY)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    assert [" ".join(line.split()) for line in done.stdout.splitlines()[2:]] == [
        f"test: model smol, from {REPOSITORY} at {FIRST}",
        "call format built-in",
        "reasoning none",
        "context 4,096 tokens",
        "tercet (fused) yes",
        "tercet (torch) yes",
        "vllm yes, if its version has LlamaForCausalLM",
    ]
    assert "model.safetensors" not in {name for _, name in hub.downloads}


def test_recurrent_state_fails_only_a_pool_of_our_own_engine(model, manifest, capsys):
    folder = model(RECURRENT)
    check_models(load_manifest(manifest(folder, **VLLM)))
    printed = capsys.readouterr().out
    assert printed.count("no: model_type 'qwen3_5_text' has layers with recurrent state") == 2
    assert "has no chat template" in printed
    with pytest.raises(TercetError, match=r"test: model smol: prefill cannot run it: .* recurrent state"):
        check_models(load_manifest(manifest(folder)))


@pytest.mark.parametrize("spec", [{}, VLLM])
def test_a_context_past_the_models_is_refused_on_each_engine(model, manifest, spec):
    models = [{"name": "m", "source": str(model(CONFIG)), "maxContext": 4097}]
    with pytest.raises(TercetError, match=r"maxContext is 4097, but .* 4096"):
        check_models(load_manifest(manifest(models=models, **spec)))


@pytest.mark.parametrize(
    "spec",
    [
        {"vllm": VLLM["vllm"] | {"args": ["--hf-overrides.max_position_embeddings=8192"]}},
        {"env": [{"name": "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "value": "1"}]},
    ],
)
def test_a_context_that_vllm_is_told_to_extend_passes(model, manifest, spec, capsys):
    models = [{"name": "m", "source": str(model(CONFIG)), "maxContext": 8192}]
    check_models(load_manifest(manifest(models=models, **VLLM | spec)))
    assert "--hf-overrides extends its context of 4096" in capsys.readouterr().out


def test_one_bad_model_does_not_hide_the_others(model, manifest, tmp_path, capsys):
    sources = {"gone": tmp_path / "gone", "good": model(CONFIG), "empty": model({}, "empty")}
    models = [{"name": name, "source": str(source)} for name, source in sources.items()]
    with pytest.raises(TercetError, match=r"model gone: .* does not exist.*\n.*model empty: .*vocab_size"):
        check_models(load_manifest(manifest(models=models)))
    assert "model good" in capsys.readouterr().out


def test_images_and_adapters_are_described_from_their_configs(model, manifest, tmp_path, capsys):
    folder = model(CONFIG | {"vision_config": {}})
    (adapter := tmp_path / "adapter").mkdir()
    models = [{"name": "m", "source": str(folder), "adapters": [{"name": "sql", "source": str(adapter)}]}]
    template = (
        "{% for m in messages %}{{ m.content if m.content is string else 'before[EOS]after' }}{% endfor %}"
    )
    (adapter / "adapter_config.json").write_text('{"r": 24}')
    unlike = {"prefill": {"vllm": {"args": ["--media-io-kwargs.image.x=1"]}}}
    for fields, spec, images in (
        ({}, {}, "images no: its chat template"),
        ({"chatTemplate": template}, {}, "images yes"),
        ({"chatTemplate": template}, unlike, "images no: prefill and decode differ in --media-io-kwargs"),
    ):
        check_models(load_manifest(manifest(models=[models[0] | fields], **VLLM | spec)))
        printed = " ".join(capsys.readouterr().out.split())
        assert images in printed and "adapter sql, of rank 24" in printed
    (adapter / "adapter_config.json").write_text('{"r": 24, "use_dora": true}')
    with pytest.raises(TercetError, match=r"model m: the adapter .* uses use_dora"):
        check_models(load_manifest(manifest(models=models, **VLLM)))
