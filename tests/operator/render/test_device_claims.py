"""Devices by Dynamic Resource Allocation: a class's DeviceClass, or a claim in `podTemplate`."""

import pytest

from support.rendering import OLDER, classes, objects, of_kind, on, pods
from tercet_core.errors import ManifestError
from tercet_operator.kube.cache import CachedObject
from tercet_operator.render.device_claims import earlier_templates_to_keep

H100 = "device.attributes['gpu.nvidia.com'].productName.contains('H100')"
KNOWN = classes(
    plugin={"resourceName": "nvidia.com/gpu", "backend": "torch-cuda"},
    claimed={"deviceClassName": "gpu.nvidia.com", "backend": "torch-cuda"},
    selected={"deviceClassName": "gpu.nvidia.com", "deviceSelectors": [H100], "backend": "torch-cuda"},
)
TEMPLATE = "ResourceClaimTemplate"
OWN_CLAIM = {
    "spec": {
        "resourceClaims": [{"name": "own", "resourceClaimTemplateName": "own"}],
        "containers": [{"name": "main", "resources": {"claims": [{"name": "own"}]}}],
    }
}


def test_each_pod_claims_its_roles_devices_from_a_template_that_is_applied_first():
    spec = {"known": KNOWN, "engine": "vllm", **on("selected", devices=4)}
    templates, found = of_kind(TEMPLATE, **spec), pods(**spec)
    assert objects(**spec)[:2] == [templates["prefill"], templates["decode"]]
    for role, template in templates.items():
        (request,) = template["spec"]["spec"]["devices"]["requests"]
        assert request["exactly"] == {
            "deviceClassName": "gpu.nvidia.com",
            "allocationMode": "ExactCount",
            "count": 4,
            "selectors": [{"cel": {"expression": H100}}],
        }
        (claim,) = found[role]["resourceClaims"]
        assert claim["resourceClaimTemplateName"] == template["metadata"]["name"]
        assert found[role]["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]


@pytest.mark.parametrize(("engine", "devices"), [("tercet", 1), ("vllm", 1), ("vllm", 8)])
def test_a_claimed_device_gives_the_deployment_that_a_device_plugins_does(engine, devices):
    def without_devices(accelerator):
        spec = on(accelerator, devices=devices, kvCache={"warm": {"size": "8Gi"}})
        decode = of_kind("Deployment", known=KNOWN, engine=engine, **spec)["decode"]
        pod = decode["spec"]["template"]["spec"]
        pod.pop("resourceClaims", None)
        pod["containers"][0]["resources"] = pod["containers"][0]["resources"]["requests"]
        return decode

    assert without_devices("claimed") == without_devices("plugin")


def test_a_templates_name_changes_with_its_spec_and_with_nothing_else():
    def name(accelerator="claimed", **role):
        found = of_kind(TEMPLATE, known=KNOWN, engine="vllm", **on(accelerator, **role))
        return found["decode"]["metadata"]["name"]

    assert len({name(), name("selected"), name(devices=2)}) == 3
    assert name(replicas=3, threads=2) == name()


def test_a_claim_in_a_pod_template_is_added_to_the_classs():
    pod = pods(known=KNOWN, podTemplate=OWN_CLAIM, **on("claimed"))["decode"]
    assert [it["name"] for it in pod["resourceClaims"]] == ["devices", "own"]
    assert pod["containers"][0]["resources"]["claims"] == [{"name": "devices"}, {"name": "own"}]


@pytest.mark.parametrize(
    ("scheduling", "vendor"),
    [
        ({}, None),
        ({"backend": "torch"}, None),
        ({"backend": "torch-cuda"}, "nvidia.com"),
        ({"resourceName": "amd.com/gpu"}, "amd.com"),
        ({"deviceClassName": "gpu.amd.com"}, "amd.com"),
        ({"deviceClassName": "mig.nvidia.com"}, "nvidia.com"),
        ({"deviceClassName": "big-gpus", "backend": "torch-cuda"}, "nvidia.com"),
        ({"deviceClassName": "rdu"}, "rdu"),
    ],
)
def test_a_class_knows_who_makes_its_devices(scheduling, vendor):
    assert classes(own=scheduling)["own"].spec.scheduling.vendor == vendor


@pytest.mark.parametrize(
    ("scheduling", "spec", "words"),
    [
        ({"resourceName": "a.com/b", "deviceClassName": "a"}, {}, "not both"),
        ({"deviceSelectors": [H100]}, {}, "need deviceClassName"),
        ({"deviceClassName": "a"}, {"tools": {"builtin": ["python"], "accelerator": "own"}}, "run on CPUs"),
        ({"deviceClassName": "a", "backend": "rdu"}, on("own", devices=33), "holds at most 32"),
    ],
)
def test_refusals(scheduling, spec, words):
    with pytest.raises(ManifestError, match=words):
        objects(classes(own=scheduling), **spec)


def test_an_earlier_template_stays_while_a_pod_names_it_or_it_is_one_of_its_roles_last_two():
    def cached(kind, name, role="decode", **fields):
        metadata = {"name": name, "creationTimestamp": name[-1], "labels": {"tercet.dev/role": role}}
        return CachedObject.of({"kind": kind, "metadata": metadata, **fields})

    templates = [cached(TEMPLATE, name) for name in ("e1", "d2", "c3", "b4", "a5")]
    templates.append(cached(TEMPLATE, "p0", "prefill"))
    pod = cached("Pod", "x", spec={"resourceClaims": [{"name": "a", "resourceClaimTemplateName": "e1"}]})
    kept = earlier_templates_to_keep(templates, [pod], {templates[4].ref})
    assert {ref.name for ref in kept} == {"e1", "c3", "b4", "p0"}


@pytest.mark.parametrize(("status", "like"), [(None, "plugin"), (OLDER, "cpu")])
def test_vllm_takes_a_gpu_back_end_for_gpus_unless_that_would_restart_its_pods(status, like):
    def server(accelerator):
        known = KNOWN | classes(unnamed={"backend": "torch-cuda"})
        pod = pods(known=known, engine="vllm", status=status, **on(accelerator, podTemplate=own))["decode"]
        main = pod["containers"][0]
        return main["args"], main["env"], main["resources"]["requests"]

    own = {"spec": {"resourceClaims": OWN_CLAIM["spec"]["resourceClaims"]}}
    assert server("unnamed") == server(like)


def test_each_pod_of_a_replica_has_its_own_claim():
    spec = {"known": KNOWN, "engine": "vllm", **on("claimed", devices=8, nodes=2)}
    (claim,) = of_kind("StatefulSet", **spec)["decode"]["spec"]["template"]["spec"]["resourceClaims"]
    template = of_kind(TEMPLATE, **spec)["decode"]
    assert claim["resourceClaimTemplateName"] == template["metadata"]["name"]
    assert template["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] == 8
