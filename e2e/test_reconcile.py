"""The operator against a real API server, with only the rights that the chart gives it."""

import pytest

from harness.kubectl import CommandError, core
from harness.pool import ROLES
from harness.story import eventually, step
from tercet_core.resources.pool import POOL_NAME


def test_deleted_and_edited_children_are_put_right(unscheduled):
    pool = unscheduled("tampered", decode={"replicas": 2})
    kubectl = pool.kubectl
    pool.wait_reason("PodsNotReady")
    kinds = "deployments,services,configmaps,serviceaccounts,roles,rolebindings"

    with step("every child is deleted, and comes back"):
        before = pool.children(kinds)
        kubectl("delete", kinds, "--selector", "tercet.dev/pool=tampered", "--wait=false")
        old = {child["metadata"]["uid"] for child in before}
        eventually(
            lambda: len({child["metadata"]["uid"] for child in pool.children(kinds)} - old) == len(old), 20
        )

    with step("an image, a replica count and a port are edited, and change back"):
        wanted = pool.deployment("decode")["spec"], kubectl.get("service/tampered")["spec"]
        kubectl("annotate", "deployment/tampered-decode", "example.com/team=search")
        kubectl("set", "image", "deployment/tampered-decode", "decode=other:1")
        kubectl("scale", "deployment/tampered-decode", "--replicas=3")
        kubectl.patch("service/tampered", {"spec": {"ports": [{"name": "http", "port": 81}]}})
        eventually(
            lambda: (pool.deployment("decode")["spec"], kubectl.get("service/tampered")["spec"]) == wanted, 20
        )

    with step("someone else's annotation stays"):
        assert pool.deployment("decode")["metadata"]["annotations"]["example.com/team"] == "search"


def test_a_burst_of_edits_ends_at_the_last_and_changes_no_selector(unscheduled):
    pool = unscheduled("edited")
    pool.wait_reason("PodsNotReady")
    selectors = [pool.deployment(role)["spec"]["selector"] for role in ROLES]

    with step("labels, models and replicas are edited with no pause"):
        for n in range(1, 6):
            pool.kubectl("label", pool.target, "--overwrite", f"team=t{n}")
            labels = {"team": f"t{n}", "tercet.dev/role": "other"}
            pool.edit(
                models=[{"name": f"m{n}", "source": "owner/model"}],
                decode={"replicas": n % 3 + 1, "podTemplate": {"metadata": {"labels": labels}}},
            )

    with step("the Deployments have the last edit and their first selectors"):
        eventually(pool.condition)
        decode = pool.deployment("decode")["spec"]
        assert (decode["replicas"], decode["template"]["metadata"]["labels"]["team"]) == (3, "t5")
        assert [pool.deployment(role)["spec"]["selector"] for role in ROLES] == selectors

    with step("replicas is taken out of the spec, and the count stays"):
        pool.edit(decode={"replicas": None})
        eventually(pool.condition)
        assert pool.deployment("decode")["spec"]["replicas"] == 3


def test_a_template_that_the_api_server_refuses_shows_in_status(unscheduled):
    pool = unscheduled("refused")

    with step("a misspelt field goes into a podTemplate, and the condition and an Event name it"):
        pool.edit(decode={"podTemplate": {"spec": {"nodeSelecter": {"disk": "ssd"}}}})
        assert "nodeSelecter" in pool.wait_reason("ApplyFailed")
        eventually(lambda: "nodeSelecter" in pool.kubectl("events", "--for", pool.target, "--types=Warning"))

    with step("it is taken out, and the pool goes on"):
        pool.edit(decode={"podTemplate": {"spec": {"nodeSelecter": None}}})
        pool.wait_reason("PodsNotReady")


def test_a_template_can_remove_what_the_operator_adds(unscheduled):
    pool = unscheduled("trimmed")
    container = {"name": "decode", "livenessProbe": {"$patch": "delete"}}
    pool.edit(decode={"podTemplate": {"spec": {"containers": [container]}}})
    eventually(pool.condition)
    (container,) = pool.deployment("decode")["spec"]["template"]["spec"]["containers"]
    assert "livenessProbe" not in container
    assert "readinessProbe" in container


def test_an_object_that_is_not_ours_is_left_alone(kubectl, unscheduled):
    with step("a ConfigMap has the name that a new pool needs"):
        kubectl.apply(core("ConfigMap", "taken-gateway", data={"mine": "yes"}))
        pool = unscheduled("taken")
        assert "taken-gateway" in pool.wait_reason("NameConflict")
        assert kubectl.get("configmap/taken-gateway")["data"] == {"mine": "yes"}

    with step("its owner removes it, and the pool goes on"):
        kubectl("delete", "configmap/taken-gateway")
        pool.wait_reason("PodsNotReady")


def test_orphaned_children_are_adopted_as_they_are(kubectl, unscheduled):
    pool = unscheduled("orphaned")
    pool.wait_reason("PodsNotReady")

    def deployments():
        return {(d["metadata"]["uid"], d["metadata"]["generation"]) for d in pool.children("deployments")}

    with step("the pool is deleted without its children, and made again"):
        before = deployments()
        kubectl("delete", pool.target, "--cascade=orphan", "--timeout=1m")
        unscheduled("orphaned").wait_reason("PodsNotReady")

    with step("it owns the same Deployments, unchanged"):
        assert deployments() == before
        (owner,) = pool.deployment("decode")["metadata"]["ownerReferences"]
        assert owner["uid"] == kubectl.get(pool.target)["metadata"]["uid"]


def test_a_pool_waits_for_its_accelerator_class(kubectl, unscheduled):
    name = kubectl.namespace

    with step("a pool names a class that does not exist"):
        pool = unscheduled("waiting", decode={"accelerator": name, "devices": 2})
        assert name in pool.wait_reason("UnknownAccelerator")

    with step("the class is made, and decode's pod asks for its devices"):
        scheduling = {"resourceName": "example.com/rdu", "nodeSelector": {"example.com/chip": "rdu"}}
        kind = {"apiVersion": "tercet.dev/v1alpha1", "kind": "AcceleratorClass"}
        kubectl.apply(kind | {"metadata": {"name": name}, "spec": {"scheduling": scheduling}})
        (pod,) = eventually(lambda: pool.pods("decode")).values()
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"example.com/rdu": "2"}
        assert pod["spec"]["nodeSelector"] == scheduling["nodeSelector"]


def test_the_longest_names_work_and_longer_ones_are_refused(unscheduled):
    stem = "n" * (POOL_NAME.max_length - 1)

    with step("two pools whose names differ in the last character each get their pods"):
        pools = [unscheduled(f"{stem}a"), unscheduled(f"{stem}b")]
        eventually(lambda: all(pool.pods(role) for pool in pools for role in ROLES))

    with (
        step("one more character is refused at admission"),
        pytest.raises(CommandError, match=str(POOL_NAME.max_length)),
    ):
        unscheduled(f"{stem}ab")


def test_the_gateway_apis_inference_pool_is_not_mistaken_for_ours(kubectl, unscheduled, gateway_api):
    with step("both kinds have a pool of one name"):
        kubectl.apply({"apiVersion": gateway_api, "kind": "InferencePool", "metadata": {"name": "twin"}})
        theirs = f"inferencepools.{gateway_api.split('/')[0]}/twin"
        untouched = kubectl.get(theirs)
        pool = unscheduled("twin")

    with step("ours is served, tpool names ours, and theirs is untouched"):
        pool.wait_reason("PodsNotReady")
        assert kubectl.get(pool.target)["apiVersion"] == "tercet.dev/v1alpha1"
        assert kubectl.get(theirs) == untouched
