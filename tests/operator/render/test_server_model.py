"""A vLLM server gets its model as a read-only folder, and has no need of the hub."""

import pytest

from support.vllm_pools import vllm_manifest
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.manifest import parse_pool
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.models.config import ModelConfig
from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.resources.status import CheckpointStatus
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pool import pod_specs, render_pool

CLASSES, COMMIT = builtin_accelerators(), "c" * 40
CLAIM = {"modelCache": {"claimName": "cache"}}


def rendered(status=None, **spec):
    """Decode's server, its init containers by name, and the fetch Job's container."""
    status = {"models": [{"name": "m", "source": "owner/model", "revision": COMMIT}]} | (status or {})
    pool = parse_pool(vllm_manifest(**spec) | {"status": status})
    pods = pod_specs(render_pool(apply_defaults(pool, CLASSES), CLASSES, "tercet:1"))
    (job,) = fetch_job(pool, pool.spec.models, CLASSES, pods)["spec"]["template"]["spec"]["containers"]
    init = {it["name"]: it for it in pods["decode"].get("initContainers", ())}
    return pods["decode"]["containers"][0], init, job


def variables(container):
    return {it["name"]: it.get("value") for it in container["env"]}


def settings_of(container):
    return FetchSettings.from_json(variables(container)["TERCET_SETTINGS"])


def writable(container):
    return {it["name"] for it in container["volumeMounts"] if not it.get("readOnly")}


@pytest.mark.parametrize("cache", [{}, CLAIM])
def test_only_the_job_or_else_the_init_container_downloads(cache):
    server, init, job = rendered(**cache)
    fetcher = init["tercet-model"]
    folder = str(settings_of(fetcher).link_to)
    assert folder in server["args"] and not any(it.startswith("--revision") for it in server["args"])
    assert settings_of(fetcher).models[0].revision == COMMIT
    assert {"name": "tercet-model", "mountPath": folder, "readOnly": True} in server["volumeMounts"]
    assert variables(server)["HF_HUB_OFFLINE"] == "1" and "models" not in writable(server)
    assert "HF_HUB_OFFLINE" not in variables(fetcher) | variables(job)
    assert "models" in writable(job) and ("models" in writable(fetcher)) == (not cache)


def test_the_init_container_has_the_servers_share_but_no_device():
    gpu = {"accelerator": "nvidia-h100", "resources": {"limits": {"cpu": 8}}}
    server, init, _ = rendered(prefill=gpu, decode=gpu)
    assert "nvidia.com/gpu" in server["resources"]["limits"]
    assert init["tercet-model"]["resources"]["limits"] == {"cpu": server["resources"]["limits"]["cpu"]}


@pytest.mark.parametrize(
    ("argument", "pattern"), [("--trust-remote-code", "*.py"), ("--tokenizer-mode=mistral", "tekken.json")]
)
def test_what_one_roles_arguments_need_is_fetched_for_the_claim(argument, pattern):
    _, init, job = rendered(prefill={"vllm": {"args": [argument]}}, **CLAIM)
    assert pattern in settings_of(job).server_files and settings_of(init["tercet-model"]).server_files == ()


@pytest.mark.parametrize(("draft", "online"), [("owner/draft", True), ("/models/draft", False)])
def test_a_server_stays_online_for_a_draft_model_on_the_hub(draft, online):
    server, _, _ = rendered(vllm={"args": [f"--speculative-config.model={draft}"]}, **CLAIM)
    assert ("HF_HUB_OFFLINE" not in variables(server)) == ("models" in writable(server)) == online


@pytest.mark.parametrize("trusted", [True, False])
@pytest.mark.parametrize("code", ["modeling.Model", "owner/other--modeling.Model"])
def test_a_server_stays_online_for_trusted_code_in_another_repository(code, trusted):
    checkpoint = Checkpoint.of(ModelConfig({"auto_map": {"AutoModel": code}}))
    found = {"revision": COMMIT, "checkpoint": CheckpointStatus(**checkpoint.model_dump()).to_dict()}
    status = {"models": [{"name": "m", "source": "owner/model", **found}]}
    server, _, _ = rendered(status, vllm={"args": ["--trust-remote-code"] * trusted})
    assert ("HF_HUB_OFFLINE" not in variables(server)) == (trusted and "other" in code)


def test_a_folder_is_given_as_it_is():
    server, init, _ = rendered(model={"source": "/models/m"})
    assert "/models/m" in server["args"] and "tercet-model" not in init


def test_a_pool_that_keeps_an_older_image_keeps_its_pods():
    server, init, job = rendered({"image": "tercet:old", "podVersion": 2})
    assert f"--revision={COMMIT}" in server["args"] and "tercet-model" not in init
    assert "HF_HUB_OFFLINE" not in variables(server) and settings_of(job).server_files is None


@pytest.mark.parametrize("source", ["owner/model", "/models/m"])
def test_old_and_new_servers_pair_only_if_vllm_is_given_the_same_model_argument(source):
    """vLLM's handshake compares that text, and both servers stay healthy when it fails."""
    record = {"models": [{"name": "m", "source": source, "revision": COMMIT}]}
    models, pairings = set(), set()
    for status in ({}, {"image": "tercet:old", "podVersion": 2}):
        args = rendered(record | status, model={"source": source})[0]["args"]
        (identity,) = filter(None, map(VllmIdentity.from_name, args))
        models.add(args[args.index("serve") + 1])
        pairings.add(identity.pairing)
    assert len(models) == len(pairings) == (1 if source.startswith("/") else 2)
