"""Why a pod has no node. The scheduler's messages are those of Kubernetes 1.34."""

import pytest

from support.rendering import classes
from tercet_core.resources.status import PoolStatus, RoleStatus
from tercet_operator.kube.cache import CachedObject
from tercet_operator.status.diagnosis import diagnose
from tercet_operator.status.ready import Reason, ReplicaCounts, compute_ready

CLASS = classes(gpu={"deviceClassName": "gpu.nvidia.com", "nodeSelector": {"chip": "h100"}})["gpu"]
OURS = {"name": "devices", "resourceClaimTemplateName": "p-decode-1"}
THEIRS = {"name": "nic", "resourceClaimName": "rdma"}
OTHER_NODES = "3 node(s) didn't match Pod's node affinity/selector"
NO_DEVICES = f"1 cannot allocate all claims, {OTHER_NODES}. still not schedulable, preemption: 0/4 nodes"


def pod(reason=None, message="", claims=(), gates=(), labels=None, name="a"):
    """As the operator's cache keeps it."""
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    spec = {"resourceClaims": list(claims), "schedulingGates": [{"name": it} for it in gates]}
    status = {"conditions": [condition]} if reason else {}
    metadata = {"name": name, "labels": labels or {}}
    obj = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}
    return CachedObject.of(obj).body


def gated(*gates, **fields):
    return pod("SchedulingGated", "Scheduling is blocked", gates=gates, **fields)


@pytest.mark.parametrize(
    ("waiting", "reason", "words"),
    [
        (gated("example.com/slow"), Reason.PODS_NOT_READY, "removes its gate example.com/slow"),
        (gated("kueue.x-k8s.io/topology"), Reason.PODS_NOT_READY, "Kueue has admitted"),
        (
            gated(
                "kueue.x-k8s.io/topology",
                "kueue.x-k8s.io/admission",
                labels={"kueue.x-k8s.io/queue-name": "q"},
            ),
            Reason.PODS_NOT_READY,
            "Kueue to admit it from the queue q",
        ),
        (pod("Unschedulable", NO_DEVICES, [OURS]), Reason.NO_ACCELERATOR, "DeviceClass gpu.nvidia.com for"),
        (pod("Unschedulable", NO_DEVICES, [OURS, THEIRS]), Reason.NO_ACCELERATOR, "claims: devices, nic"),
        (
            pod("Unschedulable", "request devices: device class gpu.nvidia.com does not exist.", [OURS]),
            Reason.NO_ACCELERATOR,
            "no node has the DeviceClass gpu.nvidia.com",
        ),
        (
            pod("SchedulerError", 'running "DynamicResources" filter plugin: claim a/b-x7: selector #0: bad'),
            Reason.UNSCHEDULABLE,
            "cannot be allocated: selector #0: bad",
        ),
        (pod(claims=[THEIRS]), Reason.PODS_NOT_READY, "its namespace has the ResourceClaim rdma"),
        (pod(claims=[OURS]), Reason.PODS_NOT_READY, "ResourceClaimTemplate p-decode-1"),
        (
            pod(
                "Unschedulable",
                f"1 node(s) didn't have free ports for the requested pod ports, {OTHER_NODES}.",
            ),
            Reason.UNSCHEDULABLE,
            "only one pod with hostNetwork",
        ),
    ],
)
def test_causes(waiting, reason, words):
    condition = diagnose("decode", [waiting], CLASS)
    assert condition.reason == reason
    assert words in condition.message
    assert "preemption" not in condition.message and "still not" not in condition.message


def test_a_pod_whose_gate_has_just_gone_or_whose_binding_is_retried_has_no_cause():
    assert diagnose("decode", [gated(), pod("SchedulerError", "binding rejected")], CLASS) is None


def test_a_gate_does_not_hide_a_fault():
    pods = [gated("example.com/slow"), pod("Unschedulable", "1 Insufficient memory", name="b")]
    assert diagnose("decode", pods, CLASS).reason == Reason.UNSCHEDULABLE


@pytest.mark.parametrize(("had", "reason"), [(0, Reason.WAKING), (1, Reason.DEGRADED)])
def test_a_pool_that_grows_through_a_gate_stays_ready_and_gets_no_warning(had, reason):
    ready = compute_ready(
        {"decode": ReplicaCounts(wanted=had + 1, ready=had, outdated=False)},
        {"decode"},
        before=PoolStatus(decode=RoleStatus.of(ready=had, wanted=had)),
        scale_to_zero=["decode"],
        cause=diagnose("decode", [gated("example.com/slow")]),
    )
    assert (ready.reason, ready.fault) == (reason, None)
    assert "example.com/slow" in ready.message


def test_a_rollout_that_waits_at_a_gate_says_both():
    counts = {"decode": ReplicaCounts(wanted=1, ready=1, outdated=True)}
    ready = compute_ready(
        counts, {"decode"}, before=None, cause=diagnose("decode", [gated("example.com/slow")])
    )
    assert ready.reason == Reason.ROLLING_OUT
    assert "example.com/slow" in ready.message
