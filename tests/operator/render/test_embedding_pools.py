"""A pool that embeds has only decode workers, whether its manifest or its checkpoint says so."""

import json

import pytest

from support.vllm_pools import vllm_manifest
from tercet_core.errors import FieldError, UnsupportedModelError
from tercet_core.manifest import parse_pool
from tercet_core.models.fetch import FetchSettings, fetch_all
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import ModelSettings
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool
from tercet_operator.status.conditions import encrypted_condition


def pool_of(found=None, **spec):
    status = {"models": [{"name": "m", "source": "owner/model", "task": found}]}
    return parse_pool(vllm_manifest(**spec) | {"status": status})


def rendered(pool):
    classes = builtin_accelerators()
    objects = render_pool(apply_defaults(pool, classes), classes, "tercet:1")
    return {it["metadata"]["name"]: it["spec"] for it in objects if it["kind"] == "Deployment"}


def test_a_named_task_and_a_found_one_give_the_same_pods():
    named, found = pool_of(model={"task": "embed"}), pool_of("embed")
    pods = rendered(named)
    assert pods == rendered(found) and pods["demo-prefill"]["replicas"] == 0
    args = pods["demo-decode"]["template"]["spec"]["containers"][0]["args"]
    assert "--runner=pooling" in args and "kv-transfer" not in str(args)
    assert {encrypted_condition(it, changing=False).reason for it in (named, found)} == {"MutualTls"}


def test_the_manifests_task_wins_and_no_task_changes_no_pod():
    assert "--runner=generate" in str(rendered(pool_of("embed", model={"task": "generate"})))
    assert "--runner" not in str(rendered(pool_of()))


@pytest.mark.parametrize(
    ("spec", "text"),
    [({"engine": "tercet"}, "needs engine: vllm"), ({"prefill": {"replicas": 2}}, "no prefill")],
)
def test_a_found_task_obeys_the_rules_of_a_named_one(spec, text):
    with pytest.raises(FieldError, match=f"a checkpoint is for embeddings, and task: embed .*{text}"):
        rendered(pool_of("embed", **spec))


@pytest.mark.parametrize(
    ("config", "modules", "task"),
    [
        ({"architectures": ["BertModel"]}, False, "embed"),
        ({"architectures": ["Qwen3ForCausalLM"]}, True, "embed"),
        ({"architectures": ["Qwen3ForCausalLM"]}, False, "generate"),
        ({"architectures": ["GPT2LMHeadModel"]}, False, "generate"),
        ({"architectures": ["SomeOmniModel"], "thinker_config": {"vocab_size": 9}}, False, "generate"),
        ({"architectures": None}, False, "generate"),
    ],
)
def test_the_fetch_job_finds_a_checkpoints_task(tmp_path, config, modules, task):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if modules:
        (tmp_path / "modules.json").write_text("[]")
    models = [ModelSettings(name="m", source=str(tmp_path))]
    assert fetch_all(FetchSettings(models=models, any_family=True)).models[0].task == task
    if task == "embed":
        with pytest.raises(UnsupportedModelError, match="needs engine: vllm"):
            fetch_all(FetchSettings(models=models))
