"""The pool's `podTemplate` lies under each role's own."""

import random

import pytest

from support.rendering import classes, objects, of_kind, on, pods, pool_of
from tercet_core.errors import FieldError
from tercet_core.resources.pod_template import combine
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.patch import patch_template

TOOLS = {"builtin": ["python"]}
DELETE, REPLACE = {"$patch": "delete"}, {"$patch": "replace"}


def main(name="main", **fields):
    return {"spec": {"containers": [{"name": name, **fields}]}}


def variables(pod):
    return {it["name"]: it.get("value") for it in pod["containers"][0]["env"]}


def test_every_role_and_the_fetch_job_get_it_and_a_role_overrides_it():
    shared = main(env=[{"name": "A", "value": "pool"}, {"name": "B", "value": "pool"}])
    shared["spec"] |= {"priorityClassName": "high", "nodeSelector": {"team": "a"}}
    own = main("prefill", env=[{"name": "B", "value": "own"}])
    own["spec"] |= {"priorityClassName": None}
    spec = {"podTemplate": shared, "prefill": {"podTemplate": own}, "tools": TOOLS}
    found, pool = pods(**spec), pool_of(**spec)
    found["fetch"] = fetch_job(pool, pool.spec.models, classes(), dict(found))["spec"]["template"]["spec"]
    assert len(found) == 5
    for role, pod in found.items():
        assert len(pod["containers"]) == 1
        assert pod["nodeSelector"] == {"team": "a"}
        assert variables(pod).items() >= {"A": "pool", "B": "own" if role == "prefill" else "pool"}.items()
        assert pod.get("priorityClassName") == (None if role == "prefill" else "high")


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
@pytest.mark.parametrize(
    "template",
    [
        lambda name: main(name, resources={"limits": {"memory": "9Gi", "cpu": "1"}}),
        lambda name: main(name, image="vllm:v0.17.0"),
        lambda _: {"spec": {"securityContext": {"fsGroup": 7}, "shareProcessNamespace": True}},
        lambda _: {"spec": {"resources": {"limits": {"memory": "9Gi"}}}},
        lambda _: {"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}},
    ],
)
def test_it_has_the_effect_of_the_same_template_in_each_role(engine, template):
    spec = {"engine": engine, "modelCache": {"claimName": "models"}}
    each = {role: {"podTemplate": template(role)} for role in ("prefill", "decode", "gateway")}
    assert objects(**spec, podTemplate=template("main")) == objects(**spec, **each)


@pytest.mark.parametrize("kind", ["requests", "limits"])
def test_a_roles_image_and_resources_win_over_it(kind):
    amounts = {"requests": {"memory": "1Gi", "cpu": "1"}, "limits": {"memory": "2Gi", "cpu": "2"}}
    own = {"image": "own:1", "resources": {kind: {"memory": "64Gi"}}}
    found = pods(podTemplate=main(image="pool:1", resources=amounts), decode=own)
    decode, prefill = (found[role]["containers"][0] for role in ("decode", "prefill"))
    wanted = {"requests": {"cpu": "1"}, "limits": {"cpu": "2"}}
    wanted[kind]["memory"] = "64Gi"
    assert (decode["image"], decode["resources"]) == ("own:1", wanted)
    assert (prefill["image"], prefill["resources"]) == ("pool:1", amounts)


def test_its_tolerations_add_to_a_classs_and_a_roles_replace_both():
    own = {"podTemplate": {"spec": {"tolerations": [{"key": "own"}]}}}
    spec = on("nvidia-h100")
    spec["prefill"] |= own
    found = pods(podTemplate={"spec": {"tolerations": [{"key": "team"}]}}, **spec)
    keys = {role: [it["key"] for it in pod["tolerations"]] for role, pod in found.items()}
    assert keys == {"gateway": ["team"], "prefill": ["own"], "decode": ["nvidia.com/gpu", "team"]}


def test_gateways_find_their_workers_with_the_service_account_that_it_names():
    binding = of_kind("RoleBinding", podTemplate={"spec": {"serviceAccountName": "reader"}})["gateway"]
    assert [it["name"] for it in binding["subjects"]] == ["p-gateway", "reader"]


def test_keys_that_it_mounts_need_no_secret():
    template = {"spec": {"volumes": [{"name": "keys", "csi": {"driver": "vault"}}]}}
    assert DesiredAuth.of({"metadata": {"name": "p"}, "spec": {"podTemplate": template}}).secret is None


@pytest.mark.parametrize(
    ("shared", "own", "words"),
    [
        ({"nodeSelector": {}}, {}, r"^spec.podTemplate.nodeSelector: a pod template has only"),
        (main("decode"), {}, r"^spec.podTemplate: adds the container 'decode' .* name it main"),
        (main(env={"A": "b"}), main("decode", env=[]), r"^spec.podTemplate.spec.containers\[0\].env: must"),
        (main(), {"spec": {"containers": [{}]}}, r"^spec.decode.podTemplate.spec.containers\[0\]: needs"),
        (main(), main(), r"^spec.decode.podTemplate: adds the container 'main' .* name it decode"),
    ],
)
def test_an_error_names_the_template_that_has_it(shared, own, words):
    with pytest.raises(FieldError, match=words):
        objects(podTemplate=shared, decode={"podTemplate": own})


@pytest.mark.parametrize("key", ["env", "ports", "volumes", "claims"])
def test_a_label_may_have_the_name_of_a_list(key):
    template = {"metadata": {"labels": {key: "a"}, "annotations": {key: "b"}}}
    template["spec"] = {"nodeSelector": {key: "c"}}
    found = of_kind("Deployment", decode={"podTemplate": template})["decode"]["spec"]["template"]
    assert (found["metadata"]["labels"][key], found["spec"]["nodeSelector"]) == ("a", {key: "c"})


def random_patch(rng, depth=3):
    def named(item):
        items = [{"name": name} | rng.choice([item(), item(), DELETE]) for name in rng.sample("abc", 2)]
        return rng.choice([items, items, [REPLACE, *items]])

    def inner():
        return random_patch(rng, depth - 1)

    makers = {"text": lambda: rng.choice("xyz"), "args": lambda: rng.sample("xyz", 2)}
    if depth:
        makers |= {"section": inner, "containers": lambda: named(inner), "env": lambda: named(inner)}
    chosen = (field for field in makers if rng.random() < 0.7)
    patch = {field: makers[field]() if rng.random() < 0.8 else rng.choice([None, DELETE]) for field in chosen}
    return patch | (REPLACE if rng.random() < 0.1 else {})


def unordered(value):
    if isinstance(value, dict):
        return {field: unordered(it) for field, it in value.items()}
    if isinstance(value, list) and all(isinstance(it, dict) for it in value):
        return {it["name"]: unordered(it) for it in value}
    return value


def test_two_patches_combined_have_the_effect_of_one_after_the_other():
    rng = random.Random(1)
    for _ in range(300):
        base, first, second = patch_template({}, random_patch(rng), ()), random_patch(rng), random_patch(rng)
        in_turn = patch_template(patch_template(base, first, ()), second, ())
        assert unordered(patch_template(base, combine(first, second), ())) == unordered(in_turn)


def test_a_deployment_waits_for_as_long_as_a_pod_may_take_to_stop_and_start():
    def deadline(**spec):
        return of_kind("Deployment", **spec)["decode"]["spec"]["progressDeadlineSeconds"]

    assert deadline() > 3600 + 120
    assert deadline(podTemplate=main(startupProbe={"failureThreshold": 3600})) == deadline() + 3600
    assert deadline(drainTimeout="62m") == deadline() + 3600
