"""Sidecars get none of a role's secrets, and no pod changes the owner of files that others share."""

import pytest

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pool import pod_specs, render_pool

ROLES = ("gateway", "prefill", "decode", "tools")
SIDECAR = {"name": "shipper", "image": "shipper:1"}
CACHE = {"modelCache": {"claimName": "shared"}}
EARLIER = {"image": "tercet:old"}


def rendered(status=None, **spec):
    spec = {"models": [{"name": "m", "source": "owner/model"}], **spec}
    spec["tools"] = {"builtin": ["python"]} | spec.get("tools", {})
    pool = parse_pool({"metadata": {"name": "demo"}, "spec": spec, "status": status or {}})
    return pool, pod_specs(render_pool(pool, builtin_accelerators(), "tercet:1"))


def patched(**pod):
    return {"podTemplate": {"spec": pod}}


def job(*, takes_claim=False, **spec):
    pool, pods = rendered(**spec)
    made = fetch_job(pool, [], builtin_accelerators(), pods, takes_claim=takes_claim)
    return made["spec"]["template"]["spec"]


def chowned(pod):
    """The claims whose files a kubelet gives to `fsGroup`."""
    claims = [it["persistentVolumeClaim"] for it in pod["volumes"] if "persistentVolumeClaim" in it]
    return {
        it["claimName"] for it in claims if not it.get("readOnly") and "fsGroup" in pod["securityContext"]
    }


def writes_models(pod):
    (volume,) = (it for it in pod["volumes"] if it["name"] == "models")
    (mount,) = (it for it in pod["containers"][0]["volumeMounts"] if it["mountPath"].endswith("/models"))
    return not (mount.get("readOnly") or volume.get("persistentVolumeClaim", {}).get("readOnly"))


@pytest.mark.parametrize("role", ROLES)
def test_a_sidecar_that_a_webhook_injects_would_share_no_processes(role):
    assert "shareProcessNamespace" not in rendered()[1][role]


@pytest.mark.parametrize("status", [{}, EARLIER])
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    "added", [{"containers": [SIDECAR]}, {"initContainers": [SIDECAR | {"restartPolicy": "Always"}]}]
)
def test_a_sidecar_shares_processes_only_if_the_template_says_so(status, role, added):
    assert "shareProcessNamespace" not in rendered(status, **{role: patched(**added)})[1][role]
    asked = {role: patched(**added, shareProcessNamespace=True)}
    assert rendered(status, **asked)[1][role]["shareProcessNamespace"]


FILLER = SIDECAR | {"volumeMounts": [{"name": "models", "mountPath": "/models"}]}
FOLDER = patched(
    containers=[{"name": "decode", "volumeMounts": [{"name": "own", "mountPath": "/own", "readOnly": True}]}],
    volumes=[{"name": "own", "persistentVolumeClaim": {"claimName": "shared"}}],
)


@pytest.mark.parametrize(
    "spec",
    [
        CACHE,
        CACHE | {"engine": "vllm"},
        CACHE | {"decode": {"kvCache": {"cold": {"size": "1Gi", "claimName": "shared"}}}},
        CACHE | {"decode": {"kvCache": {"cold": {"size": "1Gi", "claimName": "kv"}}}},
        CACHE | {"decode": patched(initContainers=[FILLER])},
        {"decode": FOLDER},
    ],
)
def test_no_pod_takes_over_the_files_of_a_shared_claim(spec):
    pods = [*rendered(**spec)[1].values(), job(**spec)]
    assert not any("shared" in chowned(pod) for pod in pods)


def test_a_cold_tiers_own_claim_and_an_empty_model_cache_become_the_pods():
    decode = {"kvCache": {"cold": {"size": "1Gi", "claimName": "kv"}}}
    assert chowned(rendered(**CACHE, decode=decode)[1]["decode"]) == {"kv"}
    assert chowned(job(**CACHE, takes_claim=True)) == {"shared"}
    assert chowned(job(**CACHE, decode=patched(securityContext={"fsGroup": 7}))) == {"shared"}


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
def test_only_the_job_can_write_the_weights(engine):
    pods = rendered(**CACHE, engine=engine)[1]
    assert not writes_models(pods["gateway"])
    assert not writes_models(pods["decode"])
    assert writes_models(job(**CACHE, engine=engine))
    assert writes_models(rendered(engine=engine)[1]["gateway"])  # With no claim, each pod downloads.


def test_a_claim_that_the_template_makes_read_only_is_so_for_the_job():
    volume = {"name": "models", "persistentVolumeClaim": {"claimName": "shared", "readOnly": True}}
    assert not writes_models(job(**CACHE, decode=patched(volumes=[volume])))


def mounted(**mount):
    mounts = [{"mountPath": "/var/cache/tercet/models", **mount}]
    return {"decode": patched(containers=[{"name": "decode", "volumeMounts": mounts}])}


@pytest.mark.parametrize(
    "spec",
    [
        mounted(subPath="ours"),
        mounted(readOnly=True),
        {"decode": patched(containers=[{"name": "decode", "env": [{"name": "HF_HOME", "value": "/ours"}]}])},
    ],
)
def test_an_empty_cache_that_is_only_a_part_of_its_claim_is_no_reason_to_take_the_claim(spec):
    assert not chowned(job(**CACHE, **spec, takes_claim=True))


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
@pytest.mark.parametrize("wrong", [{"name": "a"}, "a", 5, ["a"], [5], True])
@pytest.mark.parametrize(
    "place",
    [
        lambda it: {"initContainers": it},
        lambda it: {"volumes": it},
        lambda it: {"containers": [SIDECAR | {"volumeMounts": it}]},
        lambda it: {"volumes": [{"name": "own", "persistentVolumeClaim": it}]},
        lambda it: {"securityContext": {"supplementalGroups": it}},
        lambda it: {"securityContext": it},
    ],
)
def test_a_part_of_the_wrong_type_is_named_or_left_to_the_api_server(engine, wrong, place):
    try:
        assert job(**CACHE, engine=engine, decode=patched(**place(wrong)))["containers"]
    except ManifestError as error:
        assert "spec.decode.podTemplate" in str(error)
