"""The objects for `spec.tools`, and that they leave the other roles alone."""

import pytest

from support.tool_specs import FILES, PYTHON, WIKI, secret
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import GatewaySettings, ToolSettings
from tercet_operator.controller.references import referenced_objects
from tercet_operator.kube.kinds import SECRET
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool

SCHEDULING = {"nodeSelector": {"a": "b"}, "tolerations": [{"key": "c"}], "images": {"tercet": "models:1"}}
CLASSES = {
    **builtin_accelerators(),
    "own": parse_accelerator({"metadata": {"name": "own"}, "spec": {"scheduling": SCHEDULING}}),
}


def render(tools, status=None, **spec):
    spec = {"models": [{"name": "m", "source": "owner/model"}], "tools": tools, **spec}
    pool = parse_pool({"metadata": {"name": "demo", "namespace": "team"}, "spec": spec, "status": status})
    objects = render_pool(apply_defaults(pool, CLASSES), CLASSES, "tercet:1")
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in objects}


def template(tools, **spec):
    return render(tools, **spec)["Deployment", "demo-tools"]["spec"]["template"]


def container(tools):
    return template(tools)["spec"]["containers"][0]


@pytest.mark.parametrize("engine", ["tercet", "vllm"])
def test_tools_add_their_own_objects_and_change_only_the_gateways_settings(engine):
    before, after = render(None, engine=engine), render(PYTHON | {"mcpServers": [WIKI]}, engine=engine)
    kinds = ("Deployment", "Service", "NetworkPolicy", "PodDisruptionBudget")
    assert after.keys() - before.keys() == {(kind, "demo-tools") for kind in kinds}
    assert [key for key in before if before[key] != after[key]] == [("ConfigMap", "demo-gateway")]
    gateway = GatewaySettings.from_json(after["ConfigMap", "demo-gateway"]["data"]["settings.json"])
    service = after["Service", gateway.workers.tools_service]["spec"]
    assert (service["clusterIP"], service["ports"][0]["name"]) == ("None", "grpc")
    assert template(PYTHON, engine=engine) == template(PYTHON)


def test_the_loops_limits_and_the_count_restart_no_tool_worker():
    assert template(PYTHON | {"maxCalls": 3, "loopTimeout": "1m", "replicas": 4}) == template(PYTHON)
    assert template(PYTHON, models=[{"name": "other", "source": "/other"}]) == template(PYTHON)


def test_the_pod_is_restricted_and_has_no_token_models_or_keys():
    pod = template(PYTHON, modelCache={"claimName": "models"})["spec"]
    decode = render(PYTHON)["Deployment", "demo-decode"]["spec"]["template"]["spec"]
    assert pod["securityContext"] == decode["securityContext"]
    assert pod["containers"][0]["securityContext"] == decode["containers"][0]["securityContext"]
    assert (pod["automountServiceAccountToken"], pod["enableServiceLinks"]) == (False, False)
    assert [volume["name"] for volume in pod["volumes"] if "emptyDir" not in volume] == [
        "members",
        "members-tls",
    ]


def test_a_secret_goes_by_reference_to_the_tool_workers_alone_and_text_is_not_expanded():
    headers = [{"name": "Authorization"} | secret(), {"name": "X-Text", "value": "$(HOME)"}]
    tools = {"mcpServers": [WIKI | {"headers": headers}]}
    users = [key for key, obj in render(tools).items() if (SECRET, "wiki") in referenced_objects(obj)]
    assert users == [("Deployment", "demo-tools")]
    settings, variable = container(tools)["env"]
    assert "$$(HOME)" in settings["value"]
    (wiki,) = ToolSettings.from_json(settings["value"]).servers
    assert variable == {"name": wiki.headers["Authorization"].variable} | secret()


@pytest.mark.parametrize(
    ("tools", "requests"),
    [
        (PYTHON, {"memory": "4352Mi", "ephemeral-storage": "2112Mi"}),
        (
            PYTHON | {"concurrency": 2, "sandbox": {"memory": "128Mi", "disk": "8Mi"}},
            {"memory": "512Mi", "ephemeral-storage": "96Mi"},
        ),
        (PYTHON | {"resources": {"limits": {"memory": "2Gi", "ephemeral-storage": "3Gi"}}}, {}),
        ({"mcpServers": [WIKI, FILES]}, {"memory": "1344Mi"}),
        ({"mcpServers": [FILES | {"maxTenants": 2}]}, {"memory": "448Mi"}),
        ({"mcpServers": [FILES | {"shared": True}]}, {"memory": "384Mi"}),
    ],
)
def test_requests_follow_from_the_limits(tools, requests):
    assert container(tools)["resources"]["requests"] == requests | {"cpu": "100m"}


def test_tenants_change_the_pod_only_once_the_pools_image_is_replaced():
    tools = {"mcpServers": [FILES]}
    pinned = template(tools, status={"image": "tercet:old"})["spec"]["containers"][0]
    assert pinned["resources"]["requests"]["memory"] == "384Mi"
    assert '"servers":[{"name":"files","command":["serve"]}]' in pinned["env"][0]["value"]
    spaces = [ToolSettings.from_json(it["env"][0]["value"]).namespace for it in (pinned, container(tools))]
    assert spaces == ["", "team"]


def test_scratch_is_a_volume_with_a_limit_that_can_be_put_elsewhere():
    main = container(PYTHON)
    scratch = str(ToolSettings.from_json(main["env"][0]["value"]).scratch_dir)
    assert {"name": "scratch", "mountPath": scratch} in main["volumeMounts"]
    assert {"name": "scratch", "emptyDir": {"sizeLimit": "2112Mi"}} in template(PYTHON)["spec"]["volumes"]
    moved = {"spec": {"volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}]}}
    assert "ephemeral-storage" not in container(PYTHON | {"podTemplate": moved})["resources"]["requests"]


def test_a_class_chooses_the_nodes_but_not_the_image():
    pod = template(PYTHON | {"accelerator": "own", "runtimeClassName": "gvisor"})["spec"]
    assert (pod["nodeSelector"], pod["tolerations"]) == ({"a": "b"}, [{"key": "c"}])
    assert (pod["runtimeClassName"], pod["containers"][0]["image"]) == ("gvisor", "tercet:1")
    assert container(PYTHON | {"image": "pandas:1"})["image"] == "pandas:1"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"accelerator": "absent"}, "no AcceleratorClass 'absent'"),
        ({"accelerator": "nvidia-h100"}, "tools run on CPUs"),
        ({"resources": {"limits": {"memory": "1Gi"}}}, "set it to 1280Mi or more"),
        ({"resources": {"limits": {"ephemeral-storage": "1Gi"}}}, "set it to 2112Mi or more"),
        ({"podTemplate": {"spec": {"containers": "all"}}}, "must be a list"),
    ],
)
def test_what_cannot_work_is_refused(fields, words):
    with pytest.raises(ManifestError, match=rf"^spec\.tools.*{words}"):
        render(PYTHON | fields)
