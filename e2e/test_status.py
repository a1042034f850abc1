"""Nobody has to read the operator's log: the condition and an Event name each cause."""

import json

import pytest

from harness.kubectl import core
from harness.pool import Pool, ask
from harness.story import eventually, step

SCHEDULED = {"podTemplate": {}}
"""Takes the place of the template that parks a role."""


def warnings(pool):
    events = pool.kubectl.list("events")
    ours = [e for e in events if e["involvedObject"]["name"] == pool.name and e["type"] == "Warning"]
    return {event["reason"] for event in ours}


@pytest.fixture
def absent_accelerator(kubectl):
    name = f"{kubectl.namespace}-absent"
    kind = {"apiVersion": "tercet.dev/v1alpha1", "kind": "AcceleratorClass"}
    scheduling = {"resourceName": "example.com/absent"}
    kubectl.apply(kind | {"metadata": {"name": name}, "spec": {"scheduling": scheduling}})
    yield name
    kubectl("delete", "acceleratorclass", name)


def test_each_broken_pool_names_its_cause_and_harms_no_other(demo, unscheduled, absent_accelerator):
    def memory(limit):
        return {"decode": SCHEDULED | {"resources": {"limits": {"memory": limit}}}}

    device = SCHEDULED | {"accelerator": absent_accelerator}
    root = {"podTemplate": {"spec": {"securityContext": {"runAsUser": 0}}}}
    unmergeable = {"podTemplate": {"spec": {"containers": "all"}}}
    faults = {
        "no-device": ("NoAccelerator", "example.com/absent", {"decode": device}),
        "no-image": (
            "ImageNotPulled",
            "absent:1",
            {"decode": SCHEDULED | {"image": "registry.invalid/absent:1"}},
        ),
        "too-small": ("OutOfMemory", "weights and KV cache need", memory("300Mi")),
        "killed": ("OutOfMemory", "was killed", memory("24Mi")),
        "as-root": ("PodsRefused", "PodSecurity", {"prefill": root}),
        "no-folder": ("ModelNotFound", "/absent", {"models": [{"name": "m", "source": "/absent"}]}),
        "no-claim": ("MissingClaim", "absent", {"modelCache": {"claimName": "absent"}}),
        "invalid": ("InvalidSpec", "spec.decode", {"decode": unmergeable}),
    }
    ready_since = demo.condition()["lastTransitionTime"]
    pools = {name: unscheduled(name, **spec) for name, (_, _, spec) in faults.items()}

    for name, (reason, words, _) in faults.items():
        with step(f"{name} says {reason}, in its condition and in an Event"):
            assert words in pools[name].wait_reason(reason)
            eventually(lambda name=name, reason=reason: reason in warnings(pools[name]))

    with step("the pool beside them was Ready all along, and answers"), demo.client() as client:
        assert demo.condition()["lastTransitionTime"] == ready_since
        assert ask(client).text

    with step("a fault is put right, and its cause goes"):
        pools["no-claim"].edit(modelCache={"claimName": "models"})
        pools["no-claim"].wait_reason("PodsNotReady")


def test_a_pool_waits_for_the_secret_with_its_keys(kubectl, unscheduled):
    with step("the gateway is to mount a Secret that does not exist"):
        pool = unscheduled("keyless", gateway={"auth": {"secretName": "team-keys"}})
        assert "team-keys" in pool.wait_reason("MissingSecret")

    with step("another controller adds a condition, the Secret appears, and the pool goes on"):
        billed = pool.condition() | {"type": "Billed"}
        patch = json.dumps([{"op": "add", "path": "/status/conditions/-", "value": billed}])
        kubectl("patch", pool.target, "--subresource=status", "--type=json", "--patch", patch)
        kubectl.apply(core("Secret", "team-keys", stringData={"team": "sk-team"}))
        pool.wait_reason("PodsNotReady")

    with step("that condition is still there, and still the other's"):
        assert "Billed" in [each["type"] for each in kubectl.get(pool.target)["status"]["conditions"]]
        ours = '{.metadata.managedFields[?(@.manager=="tercet-operator")].fieldsV1}'
        fields = kubectl("get", pool.target, "--show-managed-fields", "-o", f"jsonpath={ours}")
        assert "Ready" in fields
        assert "Billed" not in fields


def test_the_count_survives_every_change_of_its_owner(unscheduled):
    pool = unscheduled("counted", prefill={"replicas": 0}, decode={"autoscale": {"min": 2, "max": 4}})

    def counts_after(**spec):
        pool.edit(**spec)
        eventually(pool.condition)
        return [pool.deployment(role)["spec"]["replicas"] for role in ("prefill", "decode")]

    with step("an autoscaled role starts at its minimum"):
        assert counts_after() == [0, 2]

    with step("autoscale gives way to replicas, and replicas to autoscale"):
        assert counts_after(decode={"autoscale": None, "replicas": 3}) == [0, 3]
        assert counts_after(decode={"replicas": None, "autoscale": {"min": 0, "max": 4}}) == [0, 3]

    with step("with neither, a count of zero stays, whoever set it"):
        assert counts_after(prefill={"replicas": None}, decode={"autoscale": None}) == [0, 3]
        pool.kubectl("scale", "deployment/counted-decode", "--replicas=0")
        assert counts_after(env=[{"name": "EDITED", "value": "1"}]) == [0, 0]


def test_a_pool_says_that_no_operator_has_read_it_and_then_that_its_job_is_refused(release, other_namespace):
    pool = Pool(other_namespace, "unread")
    other_namespace.apply(core("ResourceQuota", "none", spec={"hard": {"pods": "0"}}))

    with step("the operator does not run"), release.stopped():
        pool.apply(modelCache=None)
        assert "WaitingForOperator" in other_namespace("get", pool.target)

    with step("it starts, and the namespace has no room for the Job's pod"):
        assert "exceeded quota: none" in pool.wait_reason("PodsRefused")
        assert not pool.condition()["lastTransitionTime"].startswith("1970")
