"""vLLM's arguments that have no effect are refused, except in a pool that already runs with them."""

import re

import pytest

from support.vllm_pools import vllm_manifest
from tercet_core.engines.vllm.ignored import IGNORED
from tercet_core.errors import FieldError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool

MODEL = {"name": "m", "source": "a/b"}


def rendered(status=None, **spec):
    pool, classes = parse_pool(vllm_manifest(**spec) | {"status": status}), builtin_accelerators()
    return str(render_pool(apply_defaults(pool, classes), classes, "tercet:new"))


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        (["--tool-call-parser", "hermes"], "models[0].chatTemplate"),
        (["--tool_call_pars=hermes"], "models[0].chatTemplate"),
        (["--no-enable-auto-tool"], "models[0].chatTemplate"),
        (["--default-chat-template-kwargs.enable_thinking=false"], "chat_template_kwargs"),
        (["--enable-lora"], "models[0].adapters"),
        (['--allowed-origins=["*"]'], "gateway.cors.origins"),
        (["--runner=pooling"], "models[0].task"),
    ],
)
def test_each_spelling_is_refused_with_the_field_to_use(args, fix):
    section = {"vllm": {"args": ["--seed=1", *args]}}
    for spec, path in ((section, "spec"), ({"decode": section}, "spec.decode")):
        with pytest.raises(
            FieldError, match=f"{re.escape(f'{path}.vllm.args[1]')}: .*no effect.*{re.escape(fix)}"
        ):
            rendered(**spec)


def test_arguments_with_an_effect_pass_even_where_their_names_are_close():
    args = ["--tokenizer-mode=mistral", "--max-loras=4", "--enable-log-requests", "--hf-token", "runner"]
    assert all(it in rendered(vllm={"args": args}) for it in args)


@pytest.mark.parametrize("status", [{"image": "tercet:old"}, {"image": "tercet:old", "podVersion": 2}])
def test_a_running_pool_keeps_its_arguments_until_its_image_is_replaced(status):
    vllm = {"args": list(IGNORED)}
    objects = rendered(status, vllm=vllm)
    assert all(f"'{option}'" in objects for option in IGNORED)
    with pytest.raises(FieldError, match="has no effect"):
        rendered(status, vllm=vllm, image="tercet:new")


@pytest.mark.parametrize(
    ("field", "spec"),
    [
        ("adapters", {"models": [MODEL | {"adapters": [{"name": "a", "source": "a/c"}]}]}),
        ("task", {"models": [MODEL | {"task": "embed"}]}),
        ("cors", {"gateway": {"cors": {"origins": ["*"]}}}),
    ],
)
def test_a_field_that_a_running_pools_image_would_ignore_asks_for_the_new_image(field, spec):
    status = {"image": "tercet:old", "podVersion": 2}
    with pytest.raises(FieldError, match=f"{field}: .*tercet:old.*set spec.image"):
        rendered(status, **spec)
    assert "tercet:new" in rendered(status, **spec, image="tercet:new")
