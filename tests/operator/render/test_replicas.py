"""The objects of a role whose replicas have several pods."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.rendering import classes, objects, of_kind, pool_of
from tercet_core.errors import ManifestError
from tercet_operator.kube import names
from tercet_operator.render.budgets import for_replicas
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool
from tercet_operator.render.replicas import with_every_replica
from tercet_operator.status.conditions import encrypted_condition

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
QUEUE, LEVEL = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/podset-required-topology"


def spec(**decode):
    return {"engine": "vllm", "decode": {"nodes": 2} | decode}


def replica(**decode):
    return of_kind("StatefulSet", **spec(**decode))["decode"]


def by_name(kind, **fields):
    return {it["metadata"]["name"]: it["spec"] for it in objects(**fields) if it["kind"] == kind}


def printed(**fields):
    pool = apply_defaults(pool_of(**fields), classes())
    return with_every_replica(pool, render_pool(pool, classes(), "tercet:1"))


def test_pods_start_together_and_find_their_leader_before_it_is_ready():
    found, services = replica()["spec"], by_name("Service", **spec())
    assert (found["replicas"], found["podManagementPolicy"]) == (2, "Parallel")
    assert services[found["serviceName"]]["publishNotReadyAddresses"]
    env = {it["name"]: it for it in found["template"]["spec"]["containers"][0]["env"]}
    assert env["TERCET_LEADER_HOST"]["value"] == f"$(TERCET_REPLICA)-0.{found['serviceName']}.team.svc"
    assert list(env).index("TERCET_REPLICA") < list(env).index("TERCET_LEADER_HOST")
    assert of_kind("Deployment", **spec()).keys() == {"prefill", "gateway"}


def test_gateways_find_only_leaders():
    services = by_name("Service", **spec())
    assert services["p-decode"]["selector"] == names.selector("p", "decode") | names.LEADER
    assert services["p-prefill"]["selector"] == names.selector("p", "prefill")


def test_pods_admit_each_other_on_any_port_unless_policies_are_off():
    own = {"podSelector": {"matchLabels": names.selector("p", "decode")}}
    assert by_name("NetworkPolicy", **spec())["p-decode-pods"]["ingress"] == [{"from": [own]}]
    assert not by_name("NetworkPolicy", **spec(), networkPolicy={"enabled": False})


@pytest.mark.parametrize(
    ("edit", "replaces"),
    [
        ({"replicas": 3}, False),
        ({"autoscale": {"max": 3}}, False),
        ({"surge": False}, False),
        ({"nodes": 4}, True),
        ({"threads": 3}, True),
        ({"topology": {"pack": "rack"}}, True),
        ({"podTemplate": {"metadata": {"labels": {QUEUE: "q"}}}}, True),
    ],
)
def test_a_replica_is_replaced_only_for_what_its_pods_run(edit, replaces):
    assert (replica(**edit)["metadata"]["name"] != replica()["metadata"]["name"]) == replaces


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.from_regex("[a-z][-a-z0-9]{0,47}[a-z0-9]", fullmatch=True), st.sampled_from(["prefill", "decode"]))
def test_names_fit_and_differ_for_pools_with_the_same_beginning(pool, group):
    one, other = (names.revision_name(pool + last, group, "digest") for last in "ab")
    assert one != other and len(names.replica_name(one, 12_500)) <= 52
    assert len(names.peers_name(pool + "a", group)) <= 63


def test_each_printed_replica_selects_and_is_placed_by_its_own_pods():
    found = printed(**spec(replicas=3, topology={"pack": "rack", "spread": "host"}))
    sets = {it["metadata"]["name"]: it["spec"] for it in found if it["kind"] == "StatefulSet"}
    assert len(sets) == 3 and "\\u0000" not in json.dumps(found)
    for name, each in sets.items():
        own, template = {names.REPLICA_LABEL: name}, each["template"]
        assert (
            own.items() <= each["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        )
        assert template["spec"]["affinity"] == {
            kind: {REQUIRED: [{"labelSelector": {"matchLabels": own}, "topologyKey": key}]}
            for kind, key in (("podAffinity", "rack"), ("podAntiAffinity", "host"))
        }
    assert found[-1]["spec"]["minAvailable"] == 5


def test_a_role_that_is_turned_off_has_no_replica():
    found = printed(engine="vllm", prefill={"nodes": 2, "replicas": 0})
    assert "StatefulSet" not in {it["kind"] for it in found}


def test_topology_adds_to_the_affinities_of_a_pod_template():
    given = {"labelSelector": {"matchLabels": {"a": "b"}}, "topologyKey": "zone"}
    template = {"spec": {"affinity": {"podAffinity": {REQUIRED: [given]}}}}
    pod = replica(topology={"pack": "rack"}, podTemplate=template)["spec"]["template"]["spec"]
    assert [it["topologyKey"] for it in pod["affinity"]["podAffinity"][REQUIRED]] == ["zone", "rack"]


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        ({"nodes": 1, "topology": {"pack": "rack"}}, "needs nodes above 1"),
        ({"topology": {"pack": "rack", "spread": "rack"}}, "different labels"),
        ({"topology": {"pack": "a rack"}}, "topology.kubernetes.io/zone"),
        (
            {"topology": {"pack": "rack"}, "podTemplate": {"spec": {"affinity": 3}}},
            "podTemplate.spec.affinity",
        ),
    ],
)
def test_a_topology_that_cannot_hold_is_refused(decode, message):
    with pytest.raises(ManifestError, match=message):
        replica(**decode)


def test_kueue_gets_the_queue_on_the_stateful_set_and_the_level_on_its_pods():
    labels = {QUEUE: "team", "kueue.x-k8s.io/priority-class": "high"}
    found = replica(topology={"pack": "rack"}, podTemplate={"metadata": {"labels": labels}})
    assert labels.items() <= found["metadata"]["labels"].items()
    assert found["spec"]["template"]["metadata"]["annotations"][LEVEL] == "rack"
    assert LEVEL not in replica(topology={"pack": "rack"})["spec"]["template"]["metadata"]["annotations"]


def test_a_level_that_the_pod_template_gives_kueue_is_the_only_one():
    metadata = {"labels": {QUEUE: "team"}, "annotations": {"kueue.x-k8s.io/podset-preferred-topology": "row"}}
    found = replica(topology={"pack": "rack"}, podTemplate={"metadata": metadata})
    assert LEVEL not in found["spec"]["template"]["metadata"]["annotations"]


def test_a_budget_that_is_lifted_keeps_no_pod():
    budget = of_kind("PodDisruptionBudget", **spec())["decode"]
    lifted = budget | {"spec": budget["spec"] | {"maxUnavailable": "100%"}}
    assert [for_replicas(it, 4)["spec"]["minAvailable"] for it in (budget, lifted)] == [3, 0]


def test_the_status_says_that_a_replicas_own_traffic_is_not_encrypted():
    condition = encrypted_condition(pool_of(**spec(), prefill={"replicas": 0}), changing=False)
    assert not condition.holds and "between the pods of a replica" in condition.message
