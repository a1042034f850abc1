"""From pods' states to a cause."""

import pytest

from tercet_core.manifest import parse_accelerator
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.kube.cache import CachedObject
from tercet_operator.status.diagnosis import current_template, diagnose, job_refusal, refusal
from tercet_operator.status.ready import Reason

SCHEDULING = {"resourceName": "nvidia.com/gpu", "nodeSelector": {"chip": "h100"}}
GPU = parse_accelerator({"metadata": {"name": "gpu"}, "spec": {"scheduling": SCHEDULING}})
BACKING_OFF = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 20s"}}


def pod(status, template="new", created="2", **metadata):
    labels = {"pod-template-hash": template}
    return {
        "metadata": {"name": "p", "creationTimestamp": created, "labels": labels, **metadata},
        "status": status,
    }


def unschedulable(message):
    message = f"0/2 nodes are available: {message}. preemption: not helpful"
    return {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}


def container(state, name="decode", **fields):
    return {"containerStatuses": [{"name": name, "image": "tercet:1", "state": state, **fields}]}


def waiting(reason, message):
    return container({"waiting": {"reason": reason, "message": message}})


def ended(code, message="", reason="Error"):
    return {"terminated": {"exitCode": code, "message": message, "reason": reason}}


@pytest.mark.parametrize(
    ("status", "reason", "words"),
    [
        (unschedulable("2 Insufficient nvidia.com/gpu"), Reason.NO_ACCELERATOR, "a free nvidia.com/gpu"),
        (unschedulable("2 didn't match Pod's node affinity/selector"), Reason.NO_ACCELERATOR, "chip=h100"),
        (unschedulable("1 Insufficient memory, 1 node affinity/selector"), Reason.UNSCHEDULABLE, "memory"),
        (unschedulable('persistentvolumeclaim "disk" not found'), Reason.MISSING_CLAIM, "disk"),
        (waiting("ErrImagePull", "denied"), Reason.IMAGE_NOT_PULLED, "tercet:1: denied"),
        (
            waiting("CreateContainerConfigError", "couldn't find key k in Secret a/b"),
            Reason.MISSING_SECRET,
            "key k",
        ),
        (waiting("CreateContainerConfigError", 'configmap "c" not found'), Reason.MISSING_CONFIG_MAP, '"c"'),
        (container(ended(2, "error: too small")), Reason.INVALID_SPEC, "decode: too small"),
        (container(ended(3, '{"level": "info"}\nerror: gated\n')), Reason.MODEL_NOT_FOUND, "decode: gated"),
        (container(ended(4, "error: mamba")), Reason.UNSUPPORTED_MODEL, "mamba"),
        (container(ended(5, "error: need 9 GiB")), Reason.OUT_OF_MEMORY, "9 GiB"),
        (container(ended(137, reason="OOMKilled")), Reason.OUT_OF_MEMORY, "memory limit"),
        (container(ended(1, "Traceback\nKeyError: 1")), Reason.CRASHING, "code 1: KeyError: 1"),
        (container(ended(3, "error: no"), name="sidecar"), Reason.CRASHING, "sidecar"),
    ],
)
def test_causes(status, reason, words):
    condition = diagnose("decode", [pod(status)], GPU)
    assert condition.reason == reason
    assert words in condition.message


def test_a_cause_stays_the_same_through_restarts_and_back_offs():
    failure = ended(3, "error: gated")
    crash = [container(failure), *(container(s, lastState=failure) for s in (BACKING_OFF, {"running": {}}))]
    pull = [
        waiting("ErrImagePull", "denied"),
        waiting("ImagePullBackOff", 'Back-off pulling image "tercet:1": ErrImagePull: denied'),
    ]
    for cycle in (crash, pull):
        assert len({diagnose("decode", [pod(status)]) for status in cycle}) == 1


@pytest.mark.parametrize(
    "pods",
    [
        [pod({})],
        [pod(waiting("ContainerCreating", ""))],
        [pod(container({"running": {}}, ready=True, restartCount=1, lastState=ended(1)))],
        [pod(container(ended(1)), template="old", created="1"), pod({})],
        [pod(container(ended(137)) | {"phase": "Failed"})],
        [pod({}, "old", "1", deletionTimestamp="3"), pod(unschedulable("1 Insufficient nvidia.com/gpu"))],
    ],
    ids=["new", "starting", "recovered", "replaced", "evicted", "waiting for its predecessor's device"],
)
def test_what_is_past_or_passing_is_no_cause(pods):
    assert diagnose("decode", pods, GPU) is None


def test_a_refusal_is_told_without_the_pods_random_name():
    failure = {
        "type": "ReplicaFailure",
        "status": "True",
        "message": 'pods "a-x7" is forbidden: exceeded quota',
    }
    assert (
        refusal("decode", {"status": {"conditions": [failure]}}).message
        == "decode: forbidden: exceeded quota"
    )


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ('Created new replica set "my-pool-decode-bad"', Reason.IMAGE_NOT_PULLED),
        ('ReplicaSet "my-pool-decode-bad" is progressing.', Reason.IMAGE_NOT_PULLED),
        ('ReplicaSet "my-pool-decode-bad" has timed out progressing.', Reason.IMAGE_NOT_PULLED),
        ('ReplicaSet "my-pool-decode-old" is progressing.', Reason.CRASHING),
        ('ReplicaSet "my-pool-decode-gone" is progressing.', Reason.CRASHING),
        ("Deployment is resumed", Reason.CRASHING),
    ],
)
def test_a_younger_pod_of_the_old_template_does_not_hide_why_a_rollout_is_stuck(message, reason):
    pods = [pod(waiting("ErrImagePull", "denied"), "bad", "1"), pod(container(ended(1)), "old", "2")]
    deployment = {"status": {"conditions": [{"type": "Progressing", "message": message}]}}
    assert diagnose("decode", pods, GPU, current_template(deployment)).reason == reason


def test_a_shortage_says_how_many_devices_one_pod_needs():
    spec = {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "8"}}}, {"name": "sidecar"}]}
    whole = pod(unschedulable("2 Insufficient nvidia.com/gpu"), namespace="team") | {"spec": spec}
    short = CachedObject.of(whole | {"apiVersion": "v1", "kind": "Pod"}).body  # As the operator keeps it.
    assert "no node has 8 free nvidia.com/gpu" in diagnose("decode", [short], GPU).message


@pytest.mark.parametrize(
    ("name", "words"), [("nvidia-h100", "--target cuda"), ("sambanova-sn50", "back end rdu")]
)
def test_a_missing_back_end_says_which_image_to_name(name, words):
    condition = diagnose("decode", [pod(container(ended(6, "error: absent")))], builtin_accelerators()[name])
    assert condition.reason == Reason.MISSING_BACKEND
    assert words in condition.message
    assert condition.message.endswith("spec.decode.image")


@pytest.mark.parametrize("prefix", ["", "(combined from similar events): "])
def test_a_jobs_latest_refusal_is_told_without_the_pods_name(prefix):
    def event(second, cause):
        said = f'{prefix}Error creating: pods "p-{second}" is forbidden: {cause}'
        return {"lastTimestamp": f"2030-01-01T00:00:0{second}Z", "message": said}

    condition = job_refusal("Job j", [event(2, "exceeded quota: q"), event(1, "no ServiceAccount")])
    assert (condition.reason, condition.message) == (
        Reason.PODS_REFUSED,
        "Job j: forbidden: exceeded quota: q",
    )
    assert job_refusal("Job j", []) is None
