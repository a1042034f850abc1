"""Computes the `Ready` condition from a pool's pod counts. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from tercet_core.resources.status import PoolCondition, PoolStatus, RoleStatus
from tercet_operator.kube.kinds import Object

READY = "Ready"


class Reason(StrEnum):
    """The reason of the `Ready` condition. The manual's table is generated from these docstrings."""

    SERVING = "Serving"
    """Every pod runs the current spec, is ready and is listed by its Service, and gateways can use them."""
    DEGRADED = "Degraded"
    """The pool still serves, but some pods are missing, or a gateway cannot use some role's workers. Scaling
    up shows as this, unless the spec was edited to do it. The message and an Event name any fault.
    """
    SCALED_TO_ZERO = "ScaledToZero"
    """A role with `autoscale.min: 0` has no pods. The gateway holds the next request until one is ready."""
    WAKING = "Waking"
    """That role's first pod is starting. If the pod fails, the pool stops being ready."""

    FETCHING_MODELS = "FetchingModels"
    """The fetch Job is running, and the message has its progress. No pod is replaced until it has finished.

    Wait.
    """
    PODS_NOT_READY = "PodsNotReady"
    """Pods are starting, and no fault is known. The message names any scheduling gate, such as Kueue's, or
    ResourceClaim that they wait for.

    If it lasts, describe the pods: a volume that cannot be attached shows only there. A vendor's worker that
    lacks TLS fails its probes until `mutualTls.enabled` is false.
    """
    ROLLING_OUT = "RollingOut"
    """Pods of an earlier spec are being replaced.

    Wait.
    """

    NO_REPLICAS = "NoReplicas"
    """The gateway, the tools, or decode without `autoscale.min: 0`, was scaled to zero.

    Scale it up.
    """
    INVALID_SPEC = "InvalidSpec"
    """The spec has an error that admission cannot check.

    Correct the field that is named.
    """
    UNKNOWN_ACCELERATOR = "UnknownAccelerator"
    """A role's AcceleratorClass is neither built in nor on the cluster.

    Correct the name, or apply the class.
    """
    VENDOR_IMAGE_NEEDED = "VendorImageNeeded"
    """A role's class runs only its vendor's image, and none is named.

    Set the role's `image`.
    """
    MISSING_API = "MissingApi"
    """A role's class has a `deviceClassName`, and the cluster lacks Dynamic Resource Allocation.

    Upgrade to Kubernetes 1.34, or give the class a `resourceName` instead.
    """
    NAME_CONFLICT = "NameConflict"
    """Another object has a name that the pool needs. It is left alone.

    Remove it, or rename the pool.
    """
    APPLY_FAILED = "ApplyFailed"
    """The API server refused an object, or did not answer.

    Look for a misspelt field in `podTemplate`.
    """
    MISSING_SECRET = "MissingSecret"
    """The spec names a Secret, or an entry of one, that is not in the namespace.

    Create it. The operator looks again every 5 seconds.
    """
    NO_API_KEYS = "NoApiKeys"
    """The keys' Secret holds no valid key, so every request gets 401.

    Add a key.
    """
    INVALID_CERTIFICATE = "InvalidCertificate"
    """Pods would refuse the certificate in `mutualTls.secretName`: it has expired or has another name, say.

    Correct the Secret, or leave `secretName` out, so that the operator issues one.
    """
    WORKERS_UNUSABLE = "WorkersUnusable"
    """The pods are ready, but gateways cannot connect to decode, or cannot serve one of the models.

    Follow the gateway's message. Look for a NetworkPolicy or a mesh between the pods.
    """
    MISSING_CONFIG_MAP = "MissingConfigMap"
    """The spec names a missing ConfigMap.

    Create it.
    """
    MISSING_CLAIM = "MissingClaim"
    """The spec names a missing PersistentVolumeClaim.

    Create it.
    """
    PODS_REFUSED = "PodsRefused"
    """A role's pods, or the fetch Job's, are not admitted: a quota, a Pod Security Standard, a missing
    ServiceAccount or RuntimeClass.

    Change the namespace's rule, or the role.
    """
    NO_ACCELERATOR = "NoAccelerator"
    """No node has the class's labels and a free device.

    Add a node, check its device plugin or DRA driver, or lower `replicas` or `devices`.
    """
    UNSCHEDULABLE = "Unschedulable"
    """A pod fits no node for another reason, such as memory or an unbound claim.

    Follow the scheduler's message.
    """
    IMAGE_NOT_PULLED = "ImageNotPulled"
    """A node cannot get an image.

    Check its name, and that the namespace has the pull Secrets.
    """
    MISSING_BACKEND = "MissingBackend"
    """A worker's image lacks its class's back end. The default image has no PyTorch.

    Build or name the image that the message says.
    """
    MODEL_NOT_FOUND = "ModelNotFound"
    """No such model, revision or folder; files that changed; no access or network; a full or read-only claim.

    Correct `source` or `revision`, or give credentials in `env`.
    """
    UNSUPPORTED_MODEL = "UnsupportedModel"
    """A model's files are damaged, or use a feature that the engine lacks.

    Fetch it again, or use `engine: vllm`.
    """
    OUT_OF_MEMORY = "OutOfMemory"
    """A container was killed, or a worker saw that weights and KV would not fit.

    Raise the memory limit, or lower `kvCache.hot.size`, `kvCache.warm.size`, `weightMemory` or `maxContext`;
    for tools, `concurrency` or `sandbox.memory`.
    """
    CRASHING = "Crashing"
    """A container exits for another reason, such as a cold tier's claim that it cannot write to, or failed
    its liveness probe.

    Read `kubectl logs --previous`.
    """


_READY = (Reason.SERVING, Reason.DEGRADED, Reason.SCALED_TO_ZERO, Reason.WAKING)
_PROGRESS = (Reason.FETCHING_MODELS, Reason.PODS_NOT_READY, Reason.ROLLING_OUT)


@dataclass(frozen=True)
class ReadyCondition:
    """The reason and the message that a pool's `Ready` condition is to have."""

    reason: Reason
    message: str
    cause: Reason | None = None
    """What is wrong with the pods that a `Degraded` pool lacks, if that is known."""

    @property
    def ready(self) -> bool:
        return self.reason in _READY

    @property
    def fault(self) -> Reason | None:
        """The reason that needs a user's action, if there is one."""
        return self.cause if self.reason in _READY + _PROGRESS else self.reason


@dataclass(frozen=True)
class ReplicaCounts:
    """One workload's pods, as its Deployment's status counts them."""

    wanted: int
    ready: int
    outdated: bool
    """Whether some pods have an earlier template."""
    stale: bool = False
    """Whether the counts are from before the Deployment's last edit, which may have outdated the pods."""

    @classmethod
    def of(cls, deployment: Object) -> Self:
        status = deployment.get("status", {})
        counted = status.get("observedGeneration", 0) >= deployment["metadata"]["generation"]
        running = status.get("replicas", 0)
        return cls(
            wanted=deployment["spec"]["replicas"],
            ready=status.get("readyReplicas", 0),
            outdated=running > status.get("updatedReplicas", 0),
            stale=running > 0 and not counted,
        )


def compute_ready(
    counts: Mapping[str, ReplicaCounts],
    with_endpoints: Collection[str],
    *,
    before: PoolStatus | None,
    scale_to_zero: Collection[str] = (),
    cause: ReadyCondition | None = None,
) -> ReadyCondition:
    """The `Ready` condition that the pods of each workload give.

    `with_endpoints` has the workloads whose Service lists a ready pod, and `scale_to_zero` those with
    `autoscale.min: 0`. `before` is the last status if that was ready with the current spec. `cause` is a
    fault in some pod, or what one waits for.
    """
    at_zero = [name for name, pods in counts.items() if not pods.wanted]
    if stopped := [name for name in at_zero if name != "prefill" and name not in scale_to_zero]:
        return ReadyCondition(Reason.NO_REPLICAS, f"scaled to zero: {', '.join(stopped)}")
    fault = cause.fault if cause else None
    detail = f"; {f'{fault}: ' if fault else ''}{cause.message}" if cause else ""
    # Scaling edits a Deployment too, and must not take a serving pool out of Ready.
    if outdated := [name for name, pods in counts.items() if pods.outdated or (pods.stale and not before)]:
        rolling = ReadyCondition(Reason.ROLLING_OUT, f"replacing the pods of {', '.join(outdated)}{detail}")
        return cause if cause and fault else rolling

    reachable = {name: pods.ready if name in with_endpoints else 0 for name, pods in counts.items()}
    short = [name for name, pods in counts.items() if reachable[name] < pods.wanted]
    if not short:
        if idle := [name for name in at_zero if name in scale_to_zero]:
            message = f"no pods of {', '.join(idle)} until requests need them"
            return ReadyCondition(Reason.SCALED_TO_ZERO, message)
        return ReadyCondition(Reason.SERVING, "every pod is ready")

    waiting = f"waiting for pods of {', '.join(short)}"
    empty = [name for name in short if not reachable[name]]
    if before and not empty:
        return ReadyCondition(Reason.DEGRADED, waiting + detail, fault)
    if before and not fault and all(name in scale_to_zero and _was_at_zero(before, name) for name in empty):
        return ReadyCondition(Reason.WAKING, waiting + detail)
    return cause or ReadyCondition(Reason.PODS_NOT_READY, waiting)


def _was_at_zero(status: PoolStatus, workload: str) -> bool:
    counts: RoleStatus | None = getattr(status, workload)
    ready = recorded_ready(status)
    return (counts is not None and not counts.wanted) or (ready is not None and ready.reason == Reason.WAKING)


def recorded_ready(status: PoolStatus) -> PoolCondition | None:
    return next((condition for condition in status.conditions if condition.type == READY), None)


def is_ready(status: PoolStatus, generation: int) -> bool:
    ready = recorded_ready(status)
    return ready is not None and ready.status == "True" and ready.observed_generation == generation
