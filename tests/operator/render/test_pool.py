"""From a pool to its objects."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.rendering import classes
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.pool import POOL_NAME
from tercet_core.settings.process import LIVENESS_SERVICE, SETTINGS_VARIABLE, GatewaySettings, WorkerSettings
from tercet_operator.kube.kinds import RENDERED
from tercet_operator.render.pool import render_pool
from tercet_operator.render.workloads import ImagePullConfig

ROLES = ("prefill", "decode", "gateway")
MODEL = {"name": "smol", "source": "owner/model"}
GPU = {
    "resourceName": "example.com/gpu",
    "nodeSelector": {"chip": "big"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "images": {"tercet": "tercet:gpu"},
}
seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)


def render(name="demo", image_pull=None, **spec):
    metadata = {"name": name, "namespace": "team", "uid": "1234"}
    pool = parse_pool({"metadata": metadata, "spec": {"models": [MODEL], **spec}})
    gpu = parse_accelerator({"metadata": {"name": "gpu"}, "spec": {"scheduling": GPU}})
    known = classes(claimed={"deviceClassName": "gpu.example.com"}) | {"gpu": gpu}
    objects = render_pool(pool, known, "tercet:1", image_pull)
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in objects}


def deployment(role, **spec):
    return render(**spec)["Deployment", f"demo-{role}"]["spec"]


def pod(role, **spec):
    return deployment(role, **spec)["template"]["spec"]


def container(role, **spec):
    return pod(role, **spec)["containers"][0]


def patched(**pod_spec):
    return pod("decode", decode={"podTemplate": {"spec": pod_spec}})


def test_every_child_is_labelled_owned_and_of_a_watched_kind():
    objects = render(decode={"accelerator": "claimed"})
    assert {kind for kind, _ in objects} == {kind.name for kind in RENDERED}
    for obj in objects.values():
        assert obj["metadata"]["labels"]["tercet.dev/pool"] == "demo"
        assert obj["metadata"]["labels"]["tercet.dev/role"] in ROLES
        assert [owner["uid"] for owner in obj["metadata"]["ownerReferences"]] == ["1234"]


@pytest.mark.parametrize("role", ROLES)
def test_pods_are_restricted_and_get_no_service_links(role):
    assert pod(role)["enableServiceLinks"] is False
    security = pod(role)["securityContext"] | container(role)["securityContext"]
    assert security["runAsNonRoot"] and security["readOnlyRootFilesystem"]
    assert security["allowPrivilegeEscalation"] is False
    assert security["capabilities"] == {"drop": ["ALL"]}
    assert security["seccompProfile"] == {"type": "RuntimeDefault"}


@seeded
@given(
    st.text("a9-", max_size=POOL_NAME.max_length - 2).map("p{}l".format) | st.just("n" * POOL_NAME.max_length)
)
def test_any_admitted_name_fits_and_every_reference_resolves(name):
    objects = render(name)
    assert all(len(child) <= 63 for _, child in objects)
    workers = GatewaySettings.from_json(
        objects["ConfigMap", f"{name}-gateway"]["data"]["settings.json"]
    ).workers
    for service in (workers.prefill_service, workers.decode_service):
        assert objects["Service", service]["spec"]["clusterIP"] == "None"
    gateway = objects["Deployment", f"{name}-gateway"]["spec"]["template"]
    assert ("ServiceAccount", gateway["spec"]["serviceAccountName"]) in objects
    assert objects["Service", name]["spec"]["selector"].items() <= gateway["metadata"]["labels"].items()


@seeded
@given(st.text("ab$()", min_size=1))
def test_settings_survive_kubernetes_expansion_of_variables(source):
    env = container("decode", models=[MODEL | {"source": source}])["env"]
    (value,) = [entry["value"] for entry in env if entry["name"] == SETTINGS_VARIABLE]
    expanded = re.sub(r"\$\$|\$\([^)]*\)", lambda found: "$" if found[0] == "$$" else "expanded", value)
    assert WorkerSettings.from_json(expanded).models[0].source == source


@pytest.mark.parametrize(
    "labels", [{"team": "a"}, {"tercet.dev/role": "other"}, {"tercet.dev/pool": None}, None]
)
def test_no_label_in_a_template_changes_or_escapes_the_selector(labels):
    spec = deployment("decode", decode={"podTemplate": {"metadata": {"labels": labels}}})
    assert spec["selector"] == deployment("decode")["selector"]
    assert spec["selector"]["matchLabels"].items() <= spec["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("edit", "restarted"),
    [
        ({"decode": {"replicas": 3}}, []),
        ({"models": [MODEL | {"chatTemplate": "{{ messages }}"}]}, []),
        ({"decode": {"threads": 2}}, ["decode"]),
        ({"gateway": {"image": "other:1"}}, ["gateway"]),
        ({"models": [MODEL | {"source": "owner/other"}]}, ["prefill", "decode"]),
        ({"env": [{"name": "A", "value": "1"}]}, list(ROLES)),
    ],
)
def test_an_edit_restarts_only_the_roles_that_it_concerns(edit, restarted):
    changed = [role for role in ROLES if deployment(role, **edit)["template"] != deployment(role)["template"]]
    assert changed == restarted


def test_an_unset_replica_count_is_left_to_others():
    assert "replicas" not in deployment("decode")
    assert deployment("prefill", prefill={"replicas": 0})["replicas"] == 0


def test_an_accelerator_class_places_workers_and_they_roll_without_surge():
    spec = {"prefill": {"accelerator": "gpu", "devices": 2}}
    assert container("prefill", **spec)["resources"]["limits"] == {"example.com/gpu": 2}
    assert container("prefill", **spec)["image"] == "tercet:gpu"
    assert pod("prefill", **spec)["nodeSelector"] == GPU["nodeSelector"]
    assert pod("prefill", **spec)["tolerations"] == GPU["tolerations"]
    assert deployment("prefill", **spec)["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert deployment("decode", **spec) == deployment("decode")


def test_a_limit_that_contradicts_devices_is_refused():
    def limits(count):
        role = {"accelerator": "gpu", "devices": 2, "resources": {"limits": {"example.com/gpu": count}}}
        return container("decode", decode=role)["resources"]["limits"]

    assert [limits(count) for count in (0, "2")] == [{"example.com/gpu": 0}, {"example.com/gpu": "2"}]
    with pytest.raises(ManifestError, match=r"^spec.decode.devices: is 2, but resources.limits has 1 "):
        limits(1)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (
            {"models": [MODEL | {"name": f"m{n}", "chatTemplate": "x" * 65_536} for n in range(16)]},
            "spec.models: .* ConfigMap holds 1,048,576",
        ),
        (
            {"models": [{"name": f"m{n}", "source": "\U0001f600" * 1024} for n in range(32)]},
            "spec.models: .* variable holds 131,071",
        ),
        (
            {"tools": {"mcpServers": [{"name": "a", "command": ["x" * 32_768] * 4}]}},
            "spec.tools.mcpServers: .* variable holds 131,071",
        ),
    ],
)
def test_settings_too_long_to_reach_a_pod_are_refused(spec, words):
    with pytest.raises(ManifestError, match=words):
        render(**spec)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("template", "words"),
    [
        ({"nodeSelector": {"a": "b"}}, r"\.nodeSelector: a pod template has only metadata and spec"),
        (
            {"spec": {"containers": [{"name": "main", "env": []}]}},
            ": adds the container 'main' with no image",
        ),
    ],
)
def test_common_slips_in_a_template_are_named_before_the_api_server_sees_them(role, template, words):
    with pytest.raises(ManifestError, match=rf"^spec\.{role}\.podTemplate{words}"):
        render(**{role: {"podTemplate": template}})


def test_the_default_cpu_request_gives_way_to_a_limit():
    assert container("decode")["resources"] == {"requests": {"cpu": "100m"}}
    limits = {"limits": {"cpu": "50m"}}
    assert container("decode", decode={"resources": limits})["resources"] == limits


@pytest.mark.parametrize("role", ROLES)
def test_pull_settings_and_the_model_cache_reach_every_pod(role):
    spec = pod(role, image_pull=ImagePullConfig("Never", ("registry",)), modelCache={"claimName": "weights"})
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["containers"][0]["imagePullPolicy"] == "Never"
    claim = {"claimName": "weights", "readOnly": True}
    assert {"name": "models", "persistentVolumeClaim": claim} in spec["volumes"]


@pytest.mark.parametrize(
    ("auth", "secrets"), [({}, ["demo-api-keys"]), ({"secretName": "mine"}, ["mine"]), ({"mode": "none"}, [])]
)
def test_the_gateway_mounts_the_keys_that_its_settings_name(auth, secrets):
    volumes = pod("gateway", gateway={"auth": auth})["volumes"]
    assert [volume["secret"]["secretName"] for volume in volumes if "secret" in volume] == [
        "demo-members",
        "demo-members-tls",
        *secrets,
    ]
    config = json.loads(render(gateway={"auth": auth})["ConfigMap", "demo-gateway"]["data"]["settings.json"])
    assert ("keys_dir" in config) == bool(secrets)


def test_a_slow_load_is_covered_by_a_startup_probe_that_can_be_changed():
    worker = container("decode")
    assert worker["startupProbe"]["periodSeconds"] * worker["startupProbe"]["failureThreshold"] >= 3600
    assert worker["livenessProbe"]["grpc"]["service"] == LIVENESS_SERVICE
    assert "service" not in worker["readinessProbe"]["grpc"]
    change = {"failureThreshold": 9000}
    (longer,) = patched(containers=[{"name": "decode", "startupProbe": change}])["containers"]
    assert longer == worker | {"startupProbe": worker["startupProbe"] | change}


def test_a_template_adds_replaces_and_removes():
    sidecar = {"name": "proxy", "image": "proxy:1"}
    models = {"name": "models", "nfs": {"server": "files", "path": "/"}}
    spec = patched(
        containers=[sidecar], volumes=[models, {"name": "tmp", "$patch": "delete"}], securityContext=None
    )
    assert spec["containers"] == [container("decode"), sidecar]
    assert [
        volume for volume in spec["volumes"] if volume["name"] not in ("shm", "members", "members-tls")
    ] == [models]
    assert "securityContext" not in spec


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"containers": {"name": "decode"}}, "containers: must be a list"),
        ({"containers": [{"image": "a"}]}, "containers[0]: needs a name"),
        ({"securityContext": "none"}, "securityContext: must be a mapping"),
        ({"$patch": "merge"}, "$patch: use replace or delete"),
        ({"$patch": "replace", "containers": "x"}, "containers: must be a list"),
    ],
)
def test_an_error_in_a_template_names_its_field(patch, message):
    with pytest.raises(ManifestError, match=re.escape(f"spec.decode.podTemplate.spec.{message}")):
        patched(**patch)


FIELDS = [
    "spec",
    "metadata",
    "labels",
    "containers",
    "name",
    "env",
    "resources",
    "limits",
    "volumes",
    "$patch",
]
JUNK = st.recursive(
    st.sampled_from([None, 1, "x", "decode", "replace", "delete"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=8,
)


@settings(seeded, max_examples=300)
@given(st.sampled_from([{}, {"$patch": "replace"}]), st.sampled_from(["spec", "pod", "container"]), JUNK)
def test_any_template_renders_or_is_a_named_mistake(directive, level, junk):
    fields = directive | (junk if isinstance(junk, dict) else {"containers": junk})
    pod_spec = {"containers": [fields | {"name": "decode"}]} if level == "container" else fields
    try:
        assert deployment("decode", decode={"podTemplate": fields if level == "spec" else {"spec": pod_spec}})
    except ManifestError as error:
        assert "podTemplate" in str(error)
