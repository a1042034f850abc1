"""The volumes of the cold tier and of packed weights, and what pods request for the tiers."""

from pathlib import Path

import pytest

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.resources.quantity import to_bytes
from tercet_core.settings.process import (
    FLUSH_SECONDS,
    SETTINGS_VARIABLE,
    WORKER_ROLES,
    GatewaySettings,
    WorkerSettings,
)
from tercet_operator.controller.references import referenced_objects
from tercet_operator.kube.kinds import CLAIM
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pool import pod_specs, render_pool

MODEL = {"name": "m", "source": "owner/model"}
WEIGHT_BYTES = 10**10
RECORD = MODEL | {"weightBytes": WEIGHT_BYTES, "kvBytesPerToken": 10**5, "maxContext": 8192}
CLASSES = builtin_accelerators()
CACHE = {"claimName": "models"}


def pool(name="demo", **spec):
    spec = {"models": [MODEL], **spec}
    return parse_pool({"metadata": {"name": name}, "spec": spec, "status": {"models": [RECORD]}})


def render(**spec):
    return render_pool(apply_defaults(pool(**spec), CLASSES), CLASSES, "tercet:1")


def pod(role="decode", **spec):
    return pod_specs(render(**spec))[role]


def cold(size="20Gi", **fields):
    return {"kvCache": {"cold": {"size": size, **fields}}}


def settings(pod):
    (text,) = (it["value"] for it in pod["containers"][0]["env"] if it["name"] == SETTINGS_VARIABLE)
    return WorkerSettings.from_json(text)


def volume_of(pod, folder):
    """The volume that has the folder, and the folder's path within it."""
    (mount,) = (it for it in pod["containers"][0]["volumeMounts"] if folder.is_relative_to(it["mountPath"]))
    assert mount.keys() == {"name", "mountPath"}
    (volume,) = (it for it in pod["volumes"] if it["name"] == mount["name"])
    return volume, folder.relative_to(mount["mountPath"])


def requested(pod, resource="ephemeral-storage"):
    return to_bytes(pod["containers"][0]["resources"]["requests"].get(resource, 0))


def claims(pod):
    return [name for kind, name in referenced_objects(pod) if kind == CLAIM]


@pytest.mark.parametrize("size", ["4Mi", "1.5G", "20Gi", "4Ti"])
def test_an_empty_dir_has_room_above_the_cap_and_the_pod_requests_it(size):
    decode = pod(decode=cold(size), modelCache=CACHE)
    volume, _ = volume_of(decode, settings(decode).cold_dir)
    cap = settings(decode).cold_bytes
    assert (
        cap * 1.05 + 2**25 < to_bytes(volume["emptyDir"]["sizeLimit"]) <= requested(decode) < 2 * cap + 2**27
    )
    assert requested(pod(decode=cold(size))) > requested(decode) + WEIGHT_BYTES


def test_each_pool_and_role_has_its_own_folder_in_the_root_of_a_claim():
    folders = set()
    for name in ("a", "a-decode", "a-prefill"):
        for role in WORKER_ROLES:
            worker = pod(role, name=name, **dict.fromkeys(WORKER_ROLES, cold(claimName="kv")))
            volume, folder = volume_of(worker, settings(worker).cold_dir)
            assert volume["persistentVolumeClaim"] == {"claimName": "kv"}
            assert (folder.parent, claims(worker), requested(worker)) == (Path(), ["kv"], requested(pod()))
            folders.add(folder)
    assert len(folders) == 6


def test_the_model_caches_claim_is_one_volume_and_rolls_as_before():
    objects = render(decode=cold(claimName="models"), modelCache=CACHE)
    decode = pod_specs(objects)["decode"]
    assert claims(decode) == ["models"]
    assert "persistentVolumeClaim" in volume_of(decode, settings(decode).cold_dir)[0]
    strategies = [it["spec"]["strategy"] for it in objects if it["kind"] == "Deployment"]
    assert [it["rollingUpdate"]["maxUnavailable"] for it in strategies] == [0, 0, 0]


def test_the_fetch_job_does_not_need_the_cold_tiers_claim():
    spec = {"decode": cold(claimName="kv"), "modelCache": CACHE}
    job = fetch_job(pool(**spec), pool().spec.models, CLASSES, pod_specs(render(**spec)))["spec"]["template"]
    assert claims(job["spec"]) == ["models"]
    mounted = {it["name"] for it in job["spec"]["containers"][0]["volumeMounts"]}
    assert mounted == {it["name"] for it in job["spec"]["volumes"]}


def test_packed_weights_have_a_volume_and_a_request():
    decode = pod(decode={"weightMemory": "12Gi"}, modelCache=CACHE)
    assert volume_of(decode, settings(decode).packed_dir)[0]["emptyDir"] == {}
    assert WEIGHT_BYTES < requested(decode) < 2 * WEIGHT_BYTES


def test_the_grace_period_covers_the_flush_and_the_memory_request_the_warm_tier():
    plain, tiered = pod(), pod(decode={"kvCache": {"warm": {"size": "2Gi"}, "cold": {"size": "1Gi"}}})
    assert tiered["terminationGracePeriodSeconds"] == plain["terminationGracePeriodSeconds"] + FLUSH_SECONDS
    assert requested(tiered, "memory") == requested(plain, "memory") + 2**31


@pytest.mark.parametrize("source", [{"hostPath": {"path": "/nvme"}}, {"emptyDir": {"medium": "Memory"}}])
def test_a_volume_that_the_template_puts_elsewhere_needs_no_request(source):
    template = {"spec": {"volumes": [{"name": "cold-kv", **source}]}}
    assert requested(pod(decode=cold() | {"podTemplate": template})) == requested(pod())


@pytest.mark.parametrize("in_template", [False, True])
def test_given_storage_is_kept_and_a_limit_that_would_evict_is_refused_with_the_least(in_template):
    def with_storage(section, amount):
        given = {"resources": {section: {"ephemeral-storage": amount}}}
        if in_template:
            given = {"podTemplate": {"spec": {"containers": [{"name": "decode", **given}]}}}
        return pod(decode=cold() | given, modelCache=CACHE)

    assert requested(with_storage("requests", "1Gi")) == 2**30
    with pytest.raises(ManifestError, match=r"limit of 20Gi on ephemeral-storage.* or more") as refusal:
        with_storage("limits", "20Gi")
    assert requested(with_storage("limits", str(refusal.value).split()[-3])) == 0


@pytest.mark.parametrize("field", ["hot", "warm", "cold", "weightMemory"])
def test_a_size_that_a_worker_would_refuse_reaches_no_pod(field):
    def sized(size):
        return {field: size} if field == "weightMemory" else {"kvCache": {field: {"size": size}}}

    with pytest.raises(ManifestError, match=rf"^spec.prefill.*{field}.* of m; set it to \d+Ki") as refusal:
        render(prefill=sized("1Mi"))
    render(prefill=sized(str(refusal.value).split()[-3]))
    render(prefill=sized("1Mi") | {"replicas": 0})
    render(prefill=sized("1Mi"), models=[{"name": "new", "source": "not/measured"}])


def test_a_memory_limit_with_no_room_for_the_warm_tier_is_refused_with_the_least():
    def limited(memory):
        return {"kvCache": {"warm": {"size": "8Gi"}}, "resources": {"limits": {"memory": memory}}}

    with pytest.raises(ManifestError, match=r"^spec.decode.resources.limits.memory.*Mi or more$") as refusal:
        render(decode=limited("12Gi"))
    render(decode=limited(str(refusal.value).split()[-3]))
    with pytest.raises(ManifestError, match=r"8342Mi or more, plus what the models take"):
        render(decode=limited("1Gi"), models=[{"name": "new", "source": "not/measured"}])


def test_tiers_change_only_their_role_and_tenants_only_the_gateways_settings():
    before = pod_specs(render())
    objects = render(decode=cold(), gateway={"tenants": [{"name": "night", "serviceTier": "flex"}]})
    assert [role for role, spec in pod_specs(objects).items() if spec != before[role]] == ["decode"]
    (config,) = (it for it in objects if it["kind"] == "ConfigMap")
    assert GatewaySettings.from_json(config["data"]["settings.json"]).flex_tenants == ("night",)
