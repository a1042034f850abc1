"""Replicas on nodes that exist only in the API server, for the scheduler, evictions and the loss of a node.

No kubelet runs their pods. So the test says when a pod is ready, and a deleted pod stays, as on a lost node.
"""

import json
from contextlib import suppress

import pytest

from harness.kubectl import CommandError, core
from harness.pool import Pool
from harness.replicas import apply_pool, replicas, summary
from harness.story import eventually, step

RACK, SIMULATED = "example.com/rack", "example.com/simulated"
NODES = {f"zz-{rack}{index}": rack for rack in "abc" for index in (1, 2)}


@pytest.fixture
def pool(here, pytestconfig):
    room = {"cpu": "1", "memory": "8Gi", "ephemeral-storage": "1Ti", "pods": "9"}
    for name, rack in NODES.items():
        node = core("Node", name, spec={"taints": [{"key": SIMULATED, "effect": "NoSchedule"}]})
        node["metadata"]["labels"] = {RACK: rack, SIMULATED: "true", "kubernetes.io/hostname": name}
        here.apply(node | {"status": {"capacity": room, "allocatable": room}})
    pool = Pool(here, "racks")
    apply_pool(pool, pytestconfig.getoption("image"), topology={"spread": "kubernetes.io/hostname"})
    eventually(lambda: replicas(pool), 120)
    yield pool
    pool.delete()
    here("delete", "nodes", "--selector", SIMULATED)
    here("delete", "pods", "--selector", "tercet.dev/pool=racks", "--force", "--wait=false")


def placed(pool, count):
    """Each replica's nodes, once `count` have all theirs."""

    def whole():
        found = {name: [it["spec"].get("nodeName") for it in pods] for name, pods in replicas(pool).items()}
        found = {name: on for name, on in found.items() if len(on) == 2 and set(on) <= NODES.keys()}
        return len(found) == count and found

    return eventually(whole)


def set_condition(pool, pod, kind, status="True", **fields):
    condition = {"type": kind, "status": status, **fields}
    patch = json.dumps({"status": {"phase": "Running", "conditions": [condition]}})
    pool.kubectl("patch", "pod", pod, "--subresource=status", "--patch", patch)


def may_evict(pool, pod, dry_run=True):
    path = f"/api/v1/namespaces/{pool.kubectl.namespace}/pods/{pod}/eviction"
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    eviction["deleteOptions"] = {"dryRun": ["All"] * dry_run}
    with suppress(CommandError):
        return bool(pool.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction)))
    return False


def test_replicas_are_placed_drained_and_replaced_whole(pool):
    with step("on one node, the status names the pod that cannot be spread"):
        (first,) = replicas(pool)
        message = pool.wait_reason("Unschedulable")
        assert message.startswith(f"decode: pod {first}-") and "anti-affinity" in message

    with step("each replica has two hosts of one rack"):
        where = {"nodeSelector": {SIMULATED: "true"}, "tolerations": [{"operator": "Exists"}]}
        pool.edit(decode={"topology": {"pack": RACK}, "podTemplate": {"spec": where}})
        placed(pool, 1)
        pool.edit(decode={"replicas": 2})
        found = placed(pool, 2)
        assert all(len(set(on)) == 2 and NODES[on[0]] == NODES[on[1]] for on in found.values())

    with step("a replica counts once all its pods are ready"):
        one, other = found
        for pod in (f"{one}-0", f"{one}-1", f"{other}-0"):
            set_condition(pool, pod, "Ready")
        eventually(lambda: summary(pool) == "1/2" and f"pod {other}-1 has not" in pool.condition()["message"])
        set_condition(pool, f"{other}-1", "Ready")
        eventually(lambda: summary(pool) == "2/2" and first not in replicas(pool))

    with step("a drain may take one replica, and must wait for it before it takes the other"):
        eventually(lambda: may_evict(pool, f"{one}-1", dry_run=False))
        set_condition(pool, f"{one}-0", "Ready", "False")
        eventually(lambda: may_evict(pool, f"{one}-0"))
        assert not may_evict(pool, f"{other}-0") and not may_evict(pool, f"{other}-1")

    with step("when the evicted pod's node is lost, another replica takes that one's place"):
        set_condition(pool, f"{one}-1", "DisruptionTarget", reason="DeletionByTaintManager")
        eventually(lambda: one not in replicas(pool))
        (new,) = placed(pool, 2).keys() - {other}
        assert f"the node of the pod {one}-1 is lost" in pool.kubectl("events", "--for", pool.target)

    with step("the pod that the lost node keeps blocks no later drain"):
        for index in (0, 1):
            set_condition(pool, f"{new}-{index}", "Ready")
        eventually(lambda: may_evict(pool, f"{other}-0"))
        assert pool.kubectl.get(f"pod/{one}-1")

    with step("scaling down keeps the older replica"):
        pool.edit(decode={"replicas": 1})
        eventually(lambda: replicas(pool).keys() == {other})

    with step("without surge, a template that the API server refuses costs no replica"):
        pool.edit(decode={"surge": False, "podTemplate": {"spec": {"hostAlias": []}}})
        assert "hostAlias" in pool.wait_reason("ApplyFailed")
        assert replicas(pool).keys() == {other} and summary(pool) == "1/1"
