"""What a pool's status adds to its spec: the image, commits and memory. And the Job that finds them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_core.engines.driver import WorkerPlacement
from tercet_core.engines.registry import drivers_for
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.sizing import MIB, ModelSize, plan_memory
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.resources.quantity import to_bytes
from tercet_operator.controller.models import records_to_keep, unresolved_models
from tercet_operator.controller.references import referenced_objects
from tercet_operator.kube.kinds import CLAIM, CONFIG_MAP, SECRET
from tercet_operator.render.defaults import apply_defaults, image_to_record
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pod_version import LATEST
from tercet_operator.render.pool import pod_specs, render_pool

COMMIT = "c" * 40
MODEL = {"name": "m", "source": "owner/model"}
RECORD = MODEL | {"revision": COMMIT, "weightBytes": 10**9, "kvBytesPerToken": 10**5, "maxContext": 8192}
GPU = {
    "resourceName": "nvidia.com/gpu",
    "nodeSelector": {"chip": "h100"},
    "tolerations": [{"key": "gpu"}],
    "images": {"tercet": "vendor:1"},
    "backend": "vendor",
}
ACCELERATORS = {
    **builtin_accelerators(),
    "gpu": parse_accelerator({"metadata": {"name": "gpu"}, "spec": {"scheduling": GPU}}),
}


def pool(status=None, **spec):
    status = {"models": [RECORD]} if status is None else status
    return parse_pool({"metadata": {"name": "demo"}, "spec": {"models": [MODEL], **spec}, "status": status})


def render(pool, image="tercet:1"):
    return render_pool(apply_defaults(pool, ACCELERATORS), ACCELERATORS, image)


def memory(role, **spec):
    return pod_specs(render(pool(**spec)))[role]["containers"][0]["resources"]["requests"].get("memory")


def job(**spec):
    new = pool({}, **spec)
    return fetch_job(new, unresolved_models(new), ACCELERATORS, pod_specs(render(new)))


def in_container(role, **fields):
    return {"podTemplate": {"spec": {"containers": [{"name": role, **fields}]}}}


def test_the_commit_reaches_both_workers_and_the_gateway():
    having = {obj["metadata"]["name"] for obj in render(pool()) if COMMIT in json.dumps(obj)}
    assert having == {"demo-prefill", "demo-decode", "demo-gateway"}


@pytest.mark.parametrize(
    ("change", "again"),
    [
        ({"name": "renamed", "maxContext": 99}, False),
        ({"revision": "main"}, False),
        ({"revision": COMMIT}, False),
        ({"revision": "v2"}, True),
        ({"source": "owner/other"}, True),
    ],
)
def test_only_another_source_or_revision_is_resolved_again(change, again):
    assert bool(unresolved_models(pool(models=[MODEL | change]))) == again


def test_a_new_claim_is_filled_with_the_recorded_commit():
    moved = pool(modelCache={"claimName": "new"})
    assert COMMIT in json.dumps(
        fetch_job(moved, unresolved_models(moved), ACCELERATORS, pod_specs(render(moved)))
    )
    assert not unresolved_models(
        pool({"models": [RECORD | {"claimName": "new"}]}, modelCache={"claimName": "new"})
    )


def test_an_earlier_commit_is_kept_until_the_pool_is_ready():
    other = {"name": "m", "source": "owner/other"}
    changed = pool({"models": [RECORD, other]}, models=[other])
    assert [r.source for r in records_to_keep(changed, ready=False)] == ["owner/other", "owner/model"]
    assert [r.source for r in records_to_keep(changed, ready=True)] == ["owner/other"]


def test_a_recorded_image_makes_the_operators_own_irrelevant():
    recorded = pool({"image": "tercet:1", "podVersion": LATEST})
    assert render(recorded, "tercet:2") == render(pool({}), "tercet:1")
    assert image_to_record(recorded, "tercet:2", ready=True) == "tercet:1"


def test_spec_image_is_used_at_once_and_recorded_when_it_serves():
    moving = pool({"image": "tercet:1"}, image="tercet:3")
    assert render(moving) == render(pool({}), "tercet:3")
    assert [image_to_record(moving, "tercet:2", ready=ready) for ready in (False, True)] == [
        "tercet:1",
        "tercet:3",
    ]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    layers=st.integers(1, 80),
    context=st.none() | st.integers(2, 32_768),
    hot=st.none() | st.integers(1 << 26, 1 << 36),
)
def test_the_request_covers_what_a_worker_will_plan_and_little_more(layers, context, hot):
    config = {"model_type": "llama", "vocab_size": 50_000, "hidden_size": 1024, "intermediate_size": 4096}
    shape = derive_shape(
        ModelConfig(
            config
            | {"num_hidden_layers": layers, "num_attention_heads": 8, "max_position_embeddings": 32_768}
        )
    )
    *figures, buffers = ModelSize.of(shape)
    names = ("weightBytes", "kvBytesPerToken", "maxContext", "stepMebibytes", "vocabularySize")
    size = dict(zip(names, (*figures, *buffers), strict=True))
    spec = {
        "status": {"models": [MODEL | size]},
        "models": [MODEL | {"maxContext": context}],
        "decode": {"kvCache": {"hot": {"size": hot}}},
    }
    _, decode = drivers_for(pool(**spec), ACCELERATORS)
    plan = plan_memory(decode.command(WorkerPlacement("", 0), [None]).settings, [shape])
    assert 0 <= to_bytes(memory("decode", **spec)) - plan.peak_bytes < 80 * MIB


@pytest.mark.parametrize(
    ("decode", "expected"),
    [
        ({"resources": {"requests": {"memory": "1Mi"}}}, "1Mi"),
        ({"resources": {"limits": {"memory": "1Mi"}}}, None),
        (in_container("decode", resources={"limits": {"memory": "1Mi"}}), None),
        (in_container("decode", resources={"requests": {"memory": "1Mi"}}), "1Mi"),
        (in_container("sidecar", image="proxy", resources={"limits": {"memory": "1Mi"}}), "2688Mi"),
        ({"accelerator": "gpu"}, None),
    ],
)
def test_the_default_request_gives_way(decode, expected):
    assert memory("decode", decode=decode) == expected


def test_the_job_has_decodes_volumes_and_any_roles_token_but_no_device():
    token = {"name": "HF_TOKEN", "value": "secret"}
    pod = {
        "volumes": [{"name": "nfs", "nfs": {"server": "files", "path": "/"}}],
        "containers": [{"name": "sidecar", "image": "proxy"}],
        "initContainers": [{"name": "copy", "resources": {"limits": {"nvidia.com/gpu": 1}}}],
        "nodeSelector": {"zone": "a"},
    }
    made = job(
        decode={"accelerator": "gpu", "podTemplate": {"spec": pod}},
        prefill=in_container("prefill", env=[token]),
    )
    spec = made["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert token in container["env"]
    assert pod["volumes"][0] in spec["volumes"]
    assert (container["image"], spec["nodeSelector"]) == ("tercet:1", {"zone": "a"})
    assert spec["tolerations"] == GPU["tolerations"]
    assert "nvidia.com/gpu" not in json.dumps(made)
    assert made["spec"]["template"]["metadata"]["labels"]["tercet.dev/role"] == "fetch"


def test_the_job_pulls_each_image_as_the_role_that_it_comes_from_does():
    def pulling(role, policy):
        pod = {
            "imagePullSecrets": [{"name": role}, {"name": "both"}],
            "containers": [{"name": role, "imagePullPolicy": policy}],
        }
        return {"image": f"{role}:1", "podTemplate": {"spec": pod}}

    made = job(gateway=pulling("gateway", "Always"), decode=pulling("decode", "Never"))
    spec = made["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert (container["image"], container["imagePullPolicy"]) == ("gateway:1", "Always")
    assert sorted(secret["name"] for secret in spec["imagePullSecrets"]) == ["both", "decode", "gateway"]


def test_a_job_is_replaced_only_by_an_edit_that_could_change_its_answer():
    name = job()["metadata"]["name"]
    assert job(decode={"replicas": 3, "threads": 2})["metadata"]["name"] == name
    assert job(env=[{"name": "HF_TOKEN", "value": "x"}])["metadata"]["name"] != name


def test_every_object_that_a_pod_needs_is_found():
    container = {
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "env", "key": "k"}}}],
        "envFrom": [{"configMapRef": {"name": "all"}}, {"secretRef": {"name": "spare", "optional": True}}],
    }
    volumes = [
        {"name": "a", "secret": {"secretName": "mounted"}},
        {"name": "b", "projected": {"sources": [{"secret": {"name": "projected"}}]}},
        {"name": "c", "persistentVolumeClaim": {"claimName": "disk"}},
    ]
    pod = {"initContainers": [container], "volumes": volumes, "imagePullSecrets": [{"name": "pull"}]}
    secrets = {(SECRET, name) for name in ("env", "mounted", "projected")}
    assert set(referenced_objects(pod)) == secrets | {(CONFIG_MAP, "all"), (CLAIM, "disk")}


def test_each_of_our_back_ends_has_a_memory_request_and_a_vendors_has_none():
    classes = ["cpu", "cpu-torch", "nvidia-h100", "gpu"]
    *ours, vendors = (memory("decode", decode={"accelerator": name}) for name in classes)
    assert len(set(ours)) == 3
    assert None not in ours
    assert vendors is None
