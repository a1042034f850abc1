"""Pods that a `podTemplate` puts on their nodes' network."""

import pytest

from support.rendering import OLDER, objects, of_kind, pods, pool_of
from tercet_core.errors import FieldError
from tercet_operator.status.conditions import pod_network_condition

HOST = {"podTemplate": {"spec": {"hostNetwork": True}}}
NO_POLICY = {"networkPolicy": {"enabled": False}}


def test_they_keep_the_clusters_dns_unless_the_template_or_an_earlier_release_says_otherwise():
    own = {"podTemplate": {"spec": {"dnsPolicy": "Default"}}}
    found = pods(**HOST, prefill=own, gateway={"podTemplate": {"spec": {"hostNetwork": False}}})
    policies = {role: pod.get("dnsPolicy") for role, pod in found.items()}
    assert policies == {"decode": "ClusterFirstWithHostNet", "prefill": "Default", "gateway": None}
    assert "dnsPolicy" not in pods(status=OLDER, decode=HOST)["decode"]


@pytest.mark.parametrize(("spec", "path"), [(HOST, "spec"), ({"decode": HOST}, "spec.decode")])
def test_vllm_is_refused_while_the_manifest_promises_policies(spec, path):
    with pytest.raises(FieldError, match=rf"^{path}.podTemplate.spec.hostNetwork: .* networkPolicy.enabled"):
        objects(engine="vllm", **spec)
    assert pods(engine="vllm", **spec, **NO_POLICY)["decode"]["hostNetwork"]
    assert pods(engine="vllm", **spec, status=OLDER)["decode"]["hostNetwork"]


@pytest.mark.parametrize(
    ("spec", "words", "warns"),
    [
        ({"gateway": HOST}, ["of gateway are", "NetworkPolicies may neither"], True),
        ({**HOST, **NO_POLICY, "prefill": {"replicas": 0}}, ["of decode, gateway are"], False),
        ({"engine": "vllm", "decode": HOST, **NO_POLICY}, ["have no authentication"], False),
        ({"engine": "vllm", "decode": HOST, "status": OLDER}, ["routes outside /v1"], True),
    ],
)
def test_the_status_says_what_is_exposed(spec, words, warns):
    condition = pod_network_condition(pool_of(**spec))
    assert (condition.holds, condition.warns) == (False, warns)
    assert [it for it in words if it not in condition.message] == []
    assert pod_network_condition(pool_of()).holds


def test_a_worker_stops_before_its_replacement_needs_its_ports():
    found = of_kind("Deployment", decode=HOST)
    surge = {role: it["spec"]["strategy"]["rollingUpdate"]["maxSurge"] for role, it in found.items()}
    assert (surge["decode"], surge["prefill"]) == (0, "25%")


def test_vllm_demands_its_key_on_every_route_there():
    def guarded(**spec):
        found = pods(engine="vllm", decode=HOST, **NO_POLICY, **spec)
        return [role for role, it in found.items() if "ApiKeyMiddleware" in str(it["containers"][0]["args"])]

    assert (guarded(), guarded(status=OLDER)) == (["decode"], [])
