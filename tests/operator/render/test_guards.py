"""What keeps a pool's pods apart, in service and able to roll: policies, budgets, strategies, grace."""

import json
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import GRPC_PORT, MCP_PORT, METRICS_PORT, GatewaySettings
from tercet_operator.kube.names import ALL_ROLES, labels
from tercet_operator.render.budgets import STALL_TIMEOUT, relax_budgets
from tercet_operator.render.pod_version import refuse_newer_fields
from tercet_operator.render.pool import render_pool

ROLES = ("prefill", "decode", "gateway")
NOW = datetime(2030, 1, 1, tzinfo=UTC)
LONG_AGO = (NOW - STALL_TIMEOUT - timedelta(seconds=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
BULK_PORT = 43_210
"""The system picks it."""
DEVICE = {"limits": {"example.com/gpu": 1}}


def render(kind, **spec):
    """The objects of one kind, by role."""
    spec = {"models": [{"name": "smol", "source": "owner/model"}], **spec}
    pool = parse_pool({"metadata": {"name": "demo", "namespace": "team"}, "spec": spec})
    scheduling = {"resourceName": "example.com/gpu"}
    gpu = parse_accelerator({"metadata": {"name": "gpu"}, "spec": {"scheduling": scheduling}})
    objects = render_pool(pool, {**builtin_accelerators(), "gpu": gpu}, "tercet:1")
    return {obj["metadata"]["labels"]["tercet.dev/role"]: obj for obj in objects if obj["kind"] == kind}


def template(role, **spec):
    return render("Deployment", **spec)[role]["spec"]["template"]


def gateway_settings(**spec):
    return GatewaySettings.from_json(render("ConfigMap", **spec)["gateway"]["data"]["settings.json"])


def connects(policies, source, target, port):
    """Kubernetes' rules for ingress. Pods are (namespace, labels), and the target's is the policies'."""

    def selects(selector, pod):
        return pod[0] == "team" and selector["matchLabels"].items() <= pod[1].items()

    def admits(rule):
        assert all(peer.keys() == {"podSelector"} for peer in rule.get("from", []))
        peer = not rule.get("from") or any(selects(peer["podSelector"], source) for peer in rule["from"])
        return peer and (not rule.get("ports") or port in [entry["port"] for entry in rule["ports"]])

    specs = [policy["spec"] for policy in policies if selects(policy["spec"]["podSelector"], target)]
    assert all(spec["policyTypes"] == ["Ingress"] for spec in specs)
    return not specs or any(admits(rule) for spec in specs for rule in spec["ingress"])


@pytest.mark.parametrize("port", [GRPC_PORT, BULK_PORT])
def test_only_a_pools_own_pods_reach_its_workers_and_anyone_its_metrics(port):
    policies = render("NetworkPolicy").values()
    own = {role: ("team", template(role)["metadata"]["labels"]) for role in ROLES}
    pods = own | {
        "another pool": ("team", labels("other", "gateway")),
        "a namesake": ("elsewhere", labels("demo", "gateway")),
        "a client": ("team", {}),
    }
    calls = {
        (source, target)
        for source, target in product(pods, ("prefill", "decode"))
        if connects(policies, pods[source], own[target], port)
    }
    assert calls == set(product(ROLES, ("prefill", "decode")))
    for source, target in product(pods.values(), own.values()):
        assert connects(policies, source, target, METRICS_PORT)
        assert connects(policies, source, own["gateway"], 8000)
    assert not render("NetworkPolicy", networkPolicy={"enabled": False})


@pytest.mark.parametrize("port", [GRPC_PORT, MCP_PORT])
def test_only_gateways_reach_tool_workers_and_those_reach_no_other_worker(port):
    tools = {"builtin": ["python"]}
    policies = render("NetworkPolicy", tools=tools).values()
    pods = {role: ("team", template(role, tools=tools)["metadata"]["labels"]) for role in ALL_ROLES}
    pods["another pool"] = "team", labels("other", "gateway")
    assert [name for name, pod in pods.items() if connects(policies, pod, pods["tools"], port)] == ["gateway"]
    assert not any(connects(policies, pods["tools"], pods[role], port) for role in ("prefill", "decode"))
    assert connects(policies, ("operator", {}), pods["tools"], METRICS_PORT)
    assert not render("NetworkPolicy", tools=tools, networkPolicy={"enabled": False})


@pytest.mark.parametrize(
    ("decode", "surges"),
    [
        ({}, True),
        ({"resources": {"limits": {"memory": "1Gi", "hugepages-2Mi": "2Mi", "example.com/gpu": 0}}}, True),
        ({"accelerator": "gpu"}, False),
        ({"resources": DEVICE}, False),
        ({"podTemplate": {"spec": {"containers": [{"name": "decode", "resources": DEVICE}]}}}, False),
        ({"podTemplate": {"spec": {"resourceClaims": [{"name": "a", "resourceClaimName": "a"}]}}}, False),
        ({"accelerator": "gpu", "surge": True}, True),
        ({"surge": False}, False),
        ({"kvCache": {"cold": {"size": "1Gi"}}}, True),
        ({"kvCache": {"cold": {"size": "1Gi", "claimName": "kv"}}}, False),
        ({"kvCache": {"cold": {"size": "1Gi", "claimName": "kv"}}, "surge": True}, True),
    ],
)
def test_pods_with_devices_or_a_cold_claim_roll_without_surge_and_the_gateway_waits_for_them(decode, surges):
    rolling = render("Deployment", decode=decode)["decode"]["spec"]["strategy"]["rollingUpdate"]
    assert (bool(rolling["maxSurge"]), rolling["maxUnavailable"]) == (surges, 0 if surges else 1)
    assert gateway_settings(decode=decode).wakes != surges
    assert template("gateway", decode=decode) == template("gateway")


@pytest.mark.parametrize(("timeout", "seconds"), [("500ms", 0.5), ("45s", 45), ("1h30m", 5400)])
@pytest.mark.parametrize("role", ROLES)
def test_the_grace_period_outlasts_the_drain_except_for_a_stuck_pod(role, timeout, seconds):
    pod = template(role, drainTimeout=timeout)["spec"]
    (main,) = pod["containers"]
    if role == "gateway":
        seconds = gateway_settings(drainTimeout=timeout).stop_seconds
    seconds += main["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > seconds
    assert main["livenessProbe"]["terminationGracePeriodSeconds"] < 10


@pytest.mark.parametrize(
    ("decode", "size"),
    [
        ({}, "128Mi"),
        ({"accelerator": "gpu", "devices": 4}, "4096Mi"),
        ({"accelerator": "gpu", "resources": {"limits": {"memory": "2Gi"}}}, "512Mi"),
        ({"resources": {"limits": {"memory": "4e8"}}}, "95Mi"),
        ({"resources": {"limits": {"memory": "512m"}}}, "128Mi"),
    ],
)
def test_shared_memory_is_sized_and_fits_the_limit(decode, size):
    pod = template("decode", decode=decode)["spec"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": size}} in pod["volumes"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in pod["containers"][0]["volumeMounts"]


def test_service_settings_reach_the_service_alone_and_cannot_take_our_labels():
    balancer = {"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.0/8"]}
    given = {"nodePort": 30080, "annotations": {"a": "b"}, "labels": {"c": "d", "tercet.dev/pool": "x"}}
    spec = {"gateway": {"service": balancer | given}}
    service = render("Service", **spec)["gateway"]
    assert balancer.items() <= service["spec"].items() and service["spec"]["ports"][0]["nodePort"] == 30080
    assert service["metadata"]["labels"] == labels("demo", "gateway") | {"c": "d"}
    assert service["metadata"]["annotations"] == {"a": "b"}
    assert render("Deployment", **spec) == render("Deployment")


@pytest.mark.parametrize("service", [{"nodePort": 30080}, {"type": "NodePort", "loadBalancerClass": "a/b"}])
def test_a_service_setting_that_its_type_ignores_is_refused(service):
    with pytest.raises(ManifestError, match="need the type"):
        render("Service", gateway={"service": service})


@pytest.mark.parametrize(
    "service",
    [
        {"ipFamilyPolicy": "PreferDualStack"},
        {"ipFamilies": ["IPv6"]},
        {"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]},
    ],
)
def test_the_service_can_have_ipv6_unless_the_pools_image_does_not_listen_there(service):
    assert service.items() <= render("Service", gateway={"service": service})["gateway"]["spec"].items()
    spec = {"models": [{"name": "m", "source": "a/b"}], "gateway": {"service": service}}
    older = parse_pool({"metadata": {"name": "a"}, "spec": spec, "status": {"image": "old", "podVersion": 2}})
    with pytest.raises(ManifestError, match=r"service\.ipFamil.*too old"):
        refuse_newer_fields(older)


@pytest.mark.parametrize(
    ("policy", "first"), [(None, "IPv6"), ("SingleStack", "IPv6"), ("PreferDualStack", "IPv4")]
)
def test_two_families_must_differ_and_be_allowed(policy, first):
    with pytest.raises(ManifestError, match="two ipFamilies"):
        render("Service", gateway={"service": {"ipFamilyPolicy": policy, "ipFamilies": [first, "IPv4"]}})


@pytest.mark.parametrize("role", ROLES)
def test_pods_ask_to_be_scraped_unless_their_template_says_otherwise(role):
    assert template(role)["metadata"]["annotations"]["prometheus.io/port"] == str(METRICS_PORT)
    patch = {"podTemplate": {"metadata": {"annotations": {"prometheus.io/scrape": "false"}}}}
    assert '"prometheus.io/scrape": "false"' in json.dumps(template(role, **{role: patch}))


def ready(status, since):
    return {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": since}]}


@pytest.mark.parametrize(
    ("status", "gives_way"),
    [
        ({"phase": "Pending"}, True),
        (ready("False", LONG_AGO), True),
        (ready("False", NOW.isoformat()), False),
        (ready("True", LONG_AGO), False),
        (ready("False", LONG_AGO) | {"phase": "Failed"}, False),
    ],
)
def test_a_budget_gives_way_once_its_role_has_waited_too_long_for_a_pod(status, gives_way):
    pod = {"metadata": {"labels": labels("demo", "decode"), "creationTimestamp": LONG_AGO}, "status": status}
    budgets = render("PodDisruptionBudget")
    relaxed = dict(zip(budgets, relax_budgets(budgets.values(), [pod], [], NOW), strict=True))
    allowed = {role: budget["spec"]["maxUnavailable"] for role, budget in relaxed.items()}
    assert allowed == {"gateway": 1, "prefill": 1, "decode": "100%" if gives_way else 1}


@pytest.mark.parametrize(
    ("refused", "since", "allowed"),
    [("True", LONG_AGO, "100%"), ("True", NOW.isoformat(), 1), ("False", LONG_AGO, 1)],
)
@pytest.mark.parametrize("role", ROLES)
def test_a_budget_also_gives_way_to_a_pod_that_is_never_admitted(role, refused, since, allowed):
    failure = {"type": "ReplicaFailure", "status": refused, "lastTransitionTime": since}
    deployment = render("Deployment")[role] | {"status": {"conditions": [failure]}}
    budgets = render("PodDisruptionBudget")
    relaxed = dict(zip(budgets, relax_budgets(budgets.values(), [], [deployment], NOW), strict=True))
    limits = {name: budget["spec"]["maxUnavailable"] for name, budget in relaxed.items()}
    assert limits == dict.fromkeys(ROLES, 1) | {role: allowed}
