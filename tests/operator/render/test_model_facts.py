"""What the fetch Job found in a model's files changes a vLLM pool's pods only for the models that need it."""

import json

import pytest
import transformers

from support.vllm_pools import vllm_manifest
from support.vocabularies import write_kimi
from tercet_core.engines.vllm.arguments import read_arguments
from tercet_core.errors import FieldError
from tercet_core.manifest import parse_pool
from tercet_core.models.fetch import FetchSettings, fetch_all
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import SETTINGS_VARIABLE
from tercet_gateway.text.tokenizer import ModelTokenizer
from tercet_operator.controller.models import _record
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pool import pod_specs, render_pool

CLASSES = builtin_accelerators()


def rendered(source="owner/model", **found):
    status = {"models": [{"name": "m", "source": source, **found}]}
    pool = parse_pool(vllm_manifest({"source": source}) | {"status": status})
    return pool, pod_specs(render_pool(apply_defaults(pool, CLASSES), CLASSES, "tercet:1"))


def test_a_server_is_given_a_tiktoken_vocabulary_in_a_form_that_needs_no_code(tmp_path):
    file = write_kimi(tmp_path, unk_token="[ABSENT]")
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 320}))
    pool, pods = rendered(str(tmp_path), convertTokenizer=True)
    (server,), fetcher = pods["decode"]["containers"], pods["decode"]["initContainers"][-1]
    (settings,) = (
        FetchSettings.from_json(it["value"]) for it in fetcher["env"] if it["name"] == SETTINGS_VARIABLE
    )
    assert read_arguments(server["args"])["--tokenizer"] == str(settings.tokenizer_to)
    assert str(settings.tokenizer_to) in [it["mountPath"] for it in server["volumeMounts"]]
    assert fetcher["volumeMounts"] == server["volumeMounts"]
    assert (
        "initContainers" not in fetch_job(pool, pool.spec.models, CLASSES, pods)["spec"]["template"]["spec"]
    )

    (target := tmp_path / "converted").mkdir()
    assert fetch_all(settings.model_copy(update={"tokenizer_to": target})).models[0].convert_tokenizer
    loaded, text = transformers.AutoTokenizer.from_pretrained(target), "the 1234<|im_end|>"
    assert (loaded.is_fast, len(loaded), loaded.eos_token) == (True, 320, "[EOS]")
    assert loaded.encode(text) == ModelTokenizer(file).encode_prompt(text)


def test_only_a_recurrent_model_gets_the_layout_that_nixl_needs():
    (_, plain), (_, recurrent) = rendered(), rendered(recurrent=True)
    for role in ("prefill", "decode"):
        for container in (recurrent[role]["containers"][0], recurrent[role]["initContainers"][-1]):
            container["env"].remove({"name": "VLLM_SSM_CONV_STATE_LAYOUT", "value": "DS"})
    assert recurrent == plain and "tokenizer" not in json.dumps(plain)


def test_the_heads_that_the_fetch_job_finds_refuse_a_layout(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 9, "num_key_value_heads": 3}))
    pool = parse_pool(vllm_manifest({"source": str(tmp_path)}, decode={"devices": 2}))
    job = fetch_job(pool, pool.spec.models, CLASSES, pod_specs(render_pool(pool, CLASSES, "tercet:1")))
    env = {it["name"]: it.get("value") for it in job["spec"]["template"]["spec"]["containers"][0]["env"]}
    (found,) = fetch_all(FetchSettings.from_json(env[SETTINGS_VARIABLE])).models
    status = pool.status.model_copy(update={"models": [_record(pool, pool.spec.models[0], found)]})
    with pytest.raises(FieldError, match=r"spec.decode.devices: .* 9 heads and 3 KV heads"):
        render_pool(pool.model_copy(update={"status": status}), CLASSES, "tercet:1")
