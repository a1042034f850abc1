"""What the Ready condition says, and when the status is rewritten."""

import pytest

from tercet_core.resources.status import DEFAULT_STATUS, PoolCondition, PoolStatus
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts, compute_ready, is_ready
from tercet_operator.status.writer import next_status, owned_status

ROLES = ("prefill", "decode", "gateway")
HEALTHY = dict.fromkeys(ROLES, ReplicaCounts(wanted=1, ready=1, outdated=False))
SERVING = ReadyCondition(Reason.SERVING, "fine")
CRASH = ReadyCondition(Reason.OUT_OF_MEMORY, "decode: too big")


def after(status, condition, now, roles=HEALTHY):
    return next_status(status, 1, condition, roles, "http://demo", now)


READY = after(PoolStatus(), SERVING, "sunday")


@pytest.mark.parametrize(
    ("change", "was_ready", "reason"),
    [
        ({}, False, Reason.SERVING),
        ({"prefill": ReplicaCounts(0, 0, False)}, False, Reason.SERVING),
        ({"prefill": ReplicaCounts(1, 0, False)}, True, Reason.PODS_NOT_READY),
        ({"decode": ReplicaCounts(2, 1, False)}, False, Reason.PODS_NOT_READY),
        ({"decode": ReplicaCounts(2, 1, False)}, True, Reason.DEGRADED),
        ({"decode": ReplicaCounts(1, 1, True)}, True, Reason.ROLLING_OUT),
        ({"decode": ReplicaCounts(1, 1, False, stale=True)}, False, Reason.ROLLING_OUT),
        ({"decode": ReplicaCounts(2, 1, False, stale=True)}, True, Reason.DEGRADED),
        ({"decode": ReplicaCounts(1, 2, False, stale=True)}, True, Reason.SERVING),
        ({"gateway": ReplicaCounts(0, 0, False)}, True, Reason.NO_REPLICAS),
    ],
)
def test_the_ready_reason_follows_the_pod_counts(change, was_ready, reason):
    assert compute_ready(HEALTHY | change, ROLES, before=READY if was_ready else None).reason == reason


@pytest.mark.parametrize("role", ROLES)
def test_a_ready_pod_counts_only_once_its_service_lists_it(role):
    condition = compute_ready(HEALTHY, set(ROLES) - {role}, before=None)
    assert not condition.ready
    assert role in condition.message


def test_counts_from_before_a_deployments_last_edit_are_not_trusted():
    status = {"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1}
    deployment = {"spec": {"replicas": 1}, "status": status}
    assert not ReplicaCounts.of(deployment | {"metadata": {"generation": 1}}).stale
    assert ReplicaCounts.of(deployment | {"metadata": {"generation": 2}}).stale


def test_the_status_changes_only_with_the_facts():
    first = after(PoolStatus(), SERVING, "monday")
    assert after(PoolStatus.model_validate(first.to_dict()), SERVING, "tuesday") == first
    assert is_ready(first, generation=1) and not is_ready(first, generation=2)
    for reason, since in ((Reason.DEGRADED, "monday"), (Reason.PODS_NOT_READY, "tuesday")):
        assert after(first, ReadyCondition(reason, ""), "tuesday").conditions[0].last_transition_time == since


@pytest.mark.parametrize("condition", [SERVING, CRASH])
def test_nothing_is_kept_of_the_status_that_a_new_pool_is_shown_with(condition):
    assert after(DEFAULT_STATUS, condition, "monday") == after(PoolStatus(), condition, "monday")


def test_what_others_write_is_not_applied():
    theirs = PoolCondition(type="Billed", status="True", reason="Paid", last_transition_time="sunday")
    shared = READY.to_dict() | {"autoscaling": {"decode": {"reason": "Steady"}}}
    shared["conditions"].append(theirs.to_dict())
    status = PoolStatus.model_validate(shared)
    assert after(status, SERVING, "monday") == owned_status(status) == READY


@pytest.mark.parametrize(
    ("decode", "reason"),
    [
        (ReplicaCounts(1, 0, False), Reason.OUT_OF_MEMORY),
        (ReplicaCounts(1, 1, True), Reason.OUT_OF_MEMORY),
        (ReplicaCounts(2, 1, False), Reason.DEGRADED),
    ],
)
def test_a_cause_is_named_whether_or_not_the_pool_still_serves(decode, reason):
    condition = compute_ready(HEALTHY | {"decode": decode}, ROLES, before=READY, cause=CRASH)
    assert (condition.reason, condition.fault) == (reason, Reason.OUT_OF_MEMORY)
    assert CRASH.message in condition.message


def reasons(role, counts, cause=None):
    status = READY
    for wanted, ready in counts:
        roles = HEALTHY | {role: ReplicaCounts(wanted, ready, False)}
        before = status if is_ready(status, 1) else None
        condition = compute_ready(
            roles, ROLES, before=before, scale_to_zero=[role], cause=None if ready else cause
        )
        status = after(status, condition, "monday", roles)
        yield condition.reason


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_pool_is_ready_while_it_sleeps_and_wakes_but_not_when_its_only_pod_fails(role):
    story = {
        (0, 1): Reason.SCALED_TO_ZERO,
        (0, 0): Reason.SCALED_TO_ZERO,
        (2, 0): Reason.WAKING,
        (3, 0): Reason.WAKING,
        (1, 1): Reason.SERVING,
        (1, 0): Reason.PODS_NOT_READY,
    }
    assert list(reasons(role, story)) == list(story.values())
    assert list(reasons(role, [(0, 0), (1, 0)], CRASH)) == [Reason.SCALED_TO_ZERO, Reason.OUT_OF_MEMORY]
