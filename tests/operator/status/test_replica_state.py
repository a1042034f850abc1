"""What the operator reads from a group's StatefulSets and pods."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.render.budgets import relax_budgets
from tercet_operator.status.ready import Reason, ReplicaCounts
from tercet_operator.status.replicas import GroupState, Phase, replicas_of
from tercet_vllm.launcher import ReplicaLostError

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def ago(minutes):
    return f"{NOW - timedelta(minutes=minutes):%Y-%m-%dT%H:%M:%SZ}"


def stateful_set(name, age=60):
    metadata = {"name": name, "labels": names.selector("p", "decode"), "creationTimestamp": ago(age)}
    return {"kind": "StatefulSet", "metadata": metadata, "spec": {"replicas": 2}}


def pod(name, *, age=60, ready=True, deleted=None, exit_line=None, phase="Running", **conditions):
    labels = {names.REPLICA_LABEL: names.revision_of(name), "controller-revision-hash": "h"}
    metadata = {"name": name, "labels": names.selector("p", "decode") | labels, "creationTimestamp": ago(age)}
    if deleted is not None:
        metadata["deletionTimestamp"] = ago(deleted)
    conditions = {"PodScheduled": {"status": "True"}, "Ready": {"status": str(ready)}} | conditions
    status = {"phase": phase, "conditions": [{"type": kind, **it} for kind, it in conditions.items()]}
    if exit_line:
        ended = {"terminated": {"exitCode": 1, "message": f"error: {exit_line}"}}
        status["containerStatuses"] = [
            {"name": "decode", "ready": ready, "restartCount": 1, "lastState": ended}
        ]
    return {"kind": "Pod", "metadata": metadata, "spec": {}, "status": status}


def unscheduled(name, age, message="Insufficient cpu", reason="Unschedulable"):
    scheduled = {"status": "False", "reason": reason, "message": message}
    return pod(name, age=age, ready=False, phase="Pending", PodScheduled=scheduled)


def group(*objects):
    return GroupState(replicas_of("decode", map(CachedObject.of, objects)), None, [], NOW, 1, "new")


def with_follower(follower, leader=None):
    return group(stateful_set("new-0"), leader or pod("new-0-0", ready=False), *filter(None, [follower]))


EVICTED = {"DisruptionTarget": {"status": "True", "reason": "DeletionByTaintManager"}}
AFFINITY = "2 node(s) didn't match pod affinity rules"


@pytest.mark.parametrize(
    ("follower", "phase"),
    [
        (pod("new-0-1"), Phase.READY),
        (pod("new-0-1", ready=False), Phase.STARTING),
        (None, Phase.UNPLACED),
        (pod("new-0-1", deleted=-2), Phase.STARTING),
        (pod("new-0-1", deleted=0.1), Phase.STARTING),
        (pod("new-0-1", deleted=1), Phase.STUCK),
        (pod("new-0-1", deleted=-2, **EVICTED), Phase.STUCK),
        (unscheduled("new-0-1", 60, reason="SchedulingGated"), Phase.STARTING),
        (unscheduled("new-0-1", 19), Phase.UNPLACED),
        (unscheduled("new-0-1", 21), Phase.STUCK),
        (unscheduled("new-0-1", 1, AFFINITY), Phase.UNPLACED),
        (unscheduled("new-0-1", 3, AFFINITY), Phase.STUCK),
    ],
)
def test_one_pod_decides_a_replicas_phase(follower, phase):
    assert [it for _, it in with_follower(follower, pod("new-0-0")).phases] == [phase]


def test_a_replica_that_holds_no_node_or_has_only_begun_keeps_waiting():
    waiting = group(stateful_set("new-0"), unscheduled("new-0-0", 60), unscheduled("new-0-1", 60))
    begun = group(stateful_set("new-0", 3), pod("new-0-0", age=3), unscheduled("new-0-1", 3, AFFINITY))
    assert [phase for it in (waiting, begun) for _, phase in it.phases] == [Phase.UNPLACED] * 2


def test_a_deleted_replica_counts_while_it_drains_and_keeps_its_name_on_a_lost_node():
    state = group(pod("old-0-0", deleted=-2), pod("old-1-0", deleted=9))
    assert [(it.name, phase) for it, phase in state.phases] == [("old-0", Phase.STOPPING)]
    assert [it.name for it in state.replicas] == ["old-0", "old-1"]


def test_counts_are_of_whole_replicas():
    pods = [pod("old-0-0"), pod("old-0-1"), pod("new-0-0"), pod("new-0-1", ready=False)]
    state = replace(group(stateful_set("old-0"), stateful_set("new-0"), *pods), wanted=2)
    assert state.counts == ReplicaCounts(wanted=2, ready=1, outdated=True)


@pytest.mark.parametrize(
    ("follower", "reason", "message"),
    [
        (pod("new-0-1", ready=False, exit_line="no NCCL"), Reason.CRASHING, "pod new-0-1: no NCCL"),
        (unscheduled("new-0-1", 1), Reason.UNSCHEDULABLE, "pod new-0-1: Insufficient cpu"),
        (None, Reason.PODS_NOT_READY, "pod new-0-1 does not exist yet"),
        (pod("new-0-1", deleted=-2), Reason.PODS_NOT_READY, "pod new-0-1 is stopping"),
        (pod("new-0-1", ready=False, phase="Pending"), Reason.PODS_NOT_READY, "pod new-0-1 has not started"),
        (
            pod("new-0-1", ready=False, ContainersReady={"status": "True"}),
            Reason.PODS_NOT_READY,
            "pod new-0-1 is on a node that does not answer",
        ),
        (pod("new-0-1", ready=False), Reason.CRASHING, f"pod new-0-0: {ReplicaLostError(1)}"),
    ],
)
def test_the_pod_at_fault_is_named_and_not_the_leader_that_it_took_down(follower, reason, message):
    leader = pod("new-0-0", ready=False, exit_line=ReplicaLostError(1))
    cause = with_follower(follower, leader).cause("decode", None)
    assert (cause.reason, cause.message) == (reason, f"decode: {message}")


def test_a_slow_load_is_the_leaders_and_a_past_failure_is_nobodys():
    assert (
        with_follower(pod("new-0-1", ready=False)).cause("decode", None).message.endswith("0-0 is not ready")
    )
    recovered = [pod(f"new-0-{n}", exit_line="once") for n in (0, 1)]
    assert group(stateful_set("new-0"), *recovered).cause("decode", None) is None


def test_a_pod_that_waits_for_a_stopping_replicas_node_is_no_fault():
    waiting = (stateful_set("new-0", 1), unscheduled("new-0-0", 1), unscheduled("new-0-1", 1))
    assert group(*waiting).cause("decode", None).fault
    assert not group(*waiting, pod("old-0-0", deleted=-2)).cause("decode", None).fault


@pytest.mark.parametrize(("age", "allowed"), [(14, 1), (16, "100%")])
def test_a_replica_whose_pods_are_refused_lifts_the_budget_in_the_end(age, allowed):
    refused = stateful_set("new-0", age)
    budget = {"kind": "PodDisruptionBudget", "metadata": refused["metadata"], "spec": {"maxUnavailable": 1}}
    assert relax_budgets([budget], [], [refused], NOW)[0]["spec"]["maxUnavailable"] == allowed
