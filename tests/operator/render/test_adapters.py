"""From the fetch Job's findings about adapters and images to the pods of a vLLM pool."""

import json

import pytest

from support.vllm_pools import vllm_manifest
from tercet_core.engines.vllm.arguments import read_arguments
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.roles import gateway_settings
from tercet_core.settings.process import SETTINGS_VARIABLE, StaticWorkers
from tercet_operator.controller.models import records_to_keep, unresolved_models
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pool import pod_specs, render_pool

CLASSES, COMMIT = builtin_accelerators(), "c" * 40
ADAPTERS = [{"name": "law", "source": "/adapters/law"}, {"name": "sql", "source": "owner/sql"}]
RECORDS = [
    {"name": "m", "source": "owner/model", "revision": "a" * 40},
    {"name": "law", "source": "/adapters/law", "adapterRank": 8},
    {"name": "sql", "source": "owner/sql", "revision": COMMIT, "adapterRank": 24},
]


def pool_of(records=RECORDS, adapters=ADAPTERS, **spec):
    return parse_pool(vllm_manifest({"adapters": adapters}, **spec) | {"status": {"models": records}})


def pods(pool):
    return pod_specs(render_pool(apply_defaults(pool, CLASSES), CLASSES, "tercet:1"))


def settings_of(container):
    return FetchSettings.from_json(
        next(it["value"] for it in container["env"] if it["name"] == SETTINGS_VARIABLE)
    )


def mount_paths(container):
    return {it["name"]: it["mountPath"] for it in container["volumeMounts"]}


def test_the_job_is_asked_only_for_what_has_no_record():
    pool = pool_of([RECORDS[0], RECORDS[2]])
    job = fetch_job(pool, unresolved_models(pool), CLASSES, pods(pool))["spec"]["template"]["spec"]
    asked = settings_of(job["containers"][0])
    assert (asked.models, [it.name for it in asked.adapters]) == ((), ["law"]) and "initContainers" not in job
    assert not unresolved_models(pool_of())
    assert [it.name for it in records_to_keep(pool_of(adapters=ADAPTERS[1:]), ready=True)] == ["m", "sql"]
    assert unresolved_models(pool_of(adapters=[{"name": "both", "source": "owner/model"}]))


def test_servers_and_gateways_agree_on_each_adapter_at_its_recorded_commit():
    token = {"name": "HF_TOKEN", "value": "t"}
    pool = pool_of(decode={"podTemplate": {"spec": {"containers": [{"name": "decode", "env": [token]}]}}})
    pod = pods(pool)["decode"]
    (server,), (*_, fetcher, _) = pod["containers"], pod["initContainers"]
    at, copied = server["args"].index("--lora-modules"), settings_of(fetcher)
    modules = list(map(json.loads, server["args"][at + 1 : at + 3]))
    assert [it["path"] for it in modules] == ["/adapters/law", f"{copied.copy_to}/0"]
    assert [(it.source, it.revision) for it in copied.adapters] == [("owner/sql", COMMIT)]
    assert token in fetcher["env"] and mount_paths(fetcher) == mount_paths(server)
    assert str(copied.copy_to) in [it["mountPath"] for it in server["volumeMounts"]]
    options = read_arguments(server["args"])
    assert (options["--max-lora-rank"], options["--max-loras"], options["--enable-lora"]) == (32, 3, True)
    gateway = gateway_settings(
        apply_defaults(pool, CLASSES), host="", workers=StaticWorkers(decode=[]), keys_dir=None
    )
    identities = [VllmIdentity.from_name(it) for it in (server["args"][4], *(it["name"] for it in modules))]
    served, expected = (
        [(it.name, it.source, it.revision, it.adapter) for it in them]
        for them in (identities, gateway.models)
    )
    assert served == expected and served[2][3] == f"owner/sql@{COMMIT}"


def test_the_users_batch_of_adapters_fits_in_host_memory():
    args = pods(pool_of(vllm={"args": ["--max-loras=5"]}))["decode"]["containers"][0]["args"]
    assert read_arguments(args).items() >= {"--max-loras": 5, "--max-cpu-loras": 5}.items()


def test_on_a_cpu_one_slot_stays_empty_for_requests_that_have_no_adapter():
    gpu = {"accelerator": "nvidia-h100"}
    args = pods(pool_of(prefill=gpu, decode=gpu))["decode"]["containers"][0]["args"]
    assert read_arguments(args)["--max-loras"] == 2
    with pytest.raises(ManifestError, match="--max-loras must be above the number of adapters, 2"):
        pods(pool_of(vllm={"args": ["--max-loras=2"]}))


def test_an_adapter_cannot_take_its_models_name():
    with pytest.raises(ManifestError, match=r"adapters\[0\]\.name: is the name of the model"):
        pods(pool_of(adapters=[{"name": "m", "source": "owner/sql"}]))


@pytest.mark.parametrize("images", [None, True])
def test_servers_take_images_if_the_models_record_says_so(images):
    rendered = pods(pool_of([RECORDS[0] | {"images": images}], []))
    for role in ("prefill", "decode"):
        assert ("--enable-scale-out" in rendered[role]["containers"][0]["args"]) == bool(images)


def test_a_users_init_containers_reach_the_job_whatever_their_names():
    given = [{"name": name, "image": "busybox"} for name in ("tokenizer", "adapters")]
    pool = pool_of(decode={"podTemplate": {"spec": {"initContainers": given}}})
    names = [it["name"] for it in pods(pool)["decode"]["initContainers"]]
    job = fetch_job(pool, pool.spec.models, CLASSES, pods(pool))["spec"]["template"]["spec"]
    assert len(set(names)) == len(names) == 6
    assert [it["name"] for it in job["initContainers"]] == ["tokenizer", "adapters"]
