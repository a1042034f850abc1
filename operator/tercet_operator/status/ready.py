"""From what a pool's children report to the pool's status. Pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple, Self

from tercet_core.resources.status import PoolCondition, PoolStatus, RoleStatus
from tercet_operator.kube.names import Role
from tercet_operator.render import Object

READY, ENCRYPTED, TENANTS_VALID = _OWN_CONDITIONS = "Ready", "Encrypted", "TenantsValid"
_MAX_MESSAGE = 1024


class Reason(StrEnum):
    """Why the `Ready` condition is what it is. Scripts read these, and the manual their docstrings."""

    SERVING = "Serving"
    """Every pod runs the current spec, is ready and is listed by its Service, and gateways can use them."""
    DEGRADED = "Degraded"
    """It was serving this spec and now lacks some pods, but no role lacks all. Scaling up shows as this,
    unless the spec was edited to do it. If the missing pods have a fault, the message and an Event name it.
    It also shows that a gateway cannot use the workers of some role, while requests are still served.
    """
    SCALED_TO_ZERO = "ScaledToZero"
    """A role with `autoscale.min: 0` has no pods. The gateway holds the next request until it has."""
    WAKING = "Waking"
    """Such a role's first pod is starting. If it has a fault, the pool stops being ready."""

    FETCHING_MODELS = "FetchingModels"
    """The fetch Job is at work. No pod is replaced until it has answered.

    Wait.
    """
    PODS_NOT_READY = "PodsNotReady"
    """Pods are starting, and no fault is known.

    If it lasts, describe the pods: a volume that cannot be attached shows only there. A vendor's worker that
    knows only plaintext fails its probes until `mutualTls.enabled` is false.
    """
    ROLLING_OUT = "RollingOut"
    """Pods of an earlier spec are being replaced.

    Wait.
    """

    NO_REPLICAS = "NoReplicas"
    """Someone scaled the gateway, the tools, or a decode role that cannot wake, to zero.

    Scale it up.
    """
    INVALID_SPEC = "InvalidSpec"
    """The spec has a mistake that admission cannot see.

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
    NAME_CONFLICT = "NameConflict"
    """An object that is not the pool's has a child's name. It is left alone.

    Remove it, or rename the pool.
    """
    APPLY_FAILED = "ApplyFailed"
    """The API server refused a child, or did not answer.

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
    """Pods would refuse the certificate in `mutualTls.secretName`: it has expired, say, or has another name.

    Correct the Secret, or leave `secretName` out, so that the operator issues one.
    """
    WORKERS_UNUSABLE = "WorkersUnusable"
    """The pods are ready, but gateways cannot connect to decode, or cannot serve one of the models.

    Follow the gateway's message. Look for a NetworkPolicy or a mesh between the pods.
    """
    MISSING_CONFIG_MAP = "MissingConfigMap"
    """The same for a ConfigMap.

    Create it.
    """
    MISSING_CLAIM = "MissingClaim"
    """The same for a PersistentVolumeClaim.

    Create it.
    """
    PODS_REFUSED = "PodsRefused"
    """A role's pods, or the fetch Job's, are not admitted: a quota, a Pod Security Standard, a missing
    ServiceAccount or RuntimeClass.

    Change the namespace's rule, or the role.
    """
    NO_ACCELERATOR = "NoAccelerator"
    """No node has the class's labels and a free device.

    Add a node, check its device plugin, or lower `replicas` or `devices`.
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
    """No such model, revision or folder; no access; no network; or a claim that cannot be written.

    Correct `source`, or give `HF_TOKEN` in `env`.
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
    reason: Reason
    message: str
    cause: Reason | None = None
    """What is wrong with the pods that a `Degraded` pool lacks, if that is known."""

    @property
    def ready(self) -> bool:
        return self.reason in _READY

    @property
    def fault(self) -> Reason | None:
        """What someone must put right."""
        return self.cause if self.reason in _READY + _PROGRESS else self.reason


class ConditionUpdate(NamedTuple):
    """What a condition is to say."""

    type: str
    holds: bool
    reason: str
    message: str
    warns: bool = False
    """Someone must put it right, so an Event tells of it."""


@dataclass(frozen=True)
class ReplicaCounts:
    """One role's pods, as its Deployment counts them."""

    wanted: int
    ready: int
    outdated: bool
    """Some are of an earlier template."""
    stale: bool = False
    """These are counts from before the Deployment's last edit, which may have outdated the pods."""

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
    roles: Mapping[Role, ReplicaCounts],
    routed: Collection[str],
    *,
    before: PoolStatus | None,
    sleepers: Collection[Role] = (),
    cause: ReadyCondition | None = None,
) -> ReadyCondition:
    """`routed` has the roles whose Service lists a ready pod, and `sleepers` those that may scale to zero.

    `before` is the last status if that was ready with the current spec. `cause` is a fault in some pod.
    """
    at_zero = [role for role, pods in roles.items() if not pods.wanted]
    if idle := [role for role in at_zero if role != "prefill" and role not in sleepers]:
        return ReadyCondition(Reason.NO_REPLICAS, f"scaled to zero: {', '.join(idle)}")
    # Scaling edits a Deployment too, and must not take a serving pool out of Ready.
    if outdated := [role for role, pods in roles.items() if pods.outdated or (pods.stale and not before)]:
        return cause or ReadyCondition(Reason.ROLLING_OUT, f"replacing the pods of {', '.join(outdated)}")

    reachable = {role: pods.ready if role in routed else 0 for role, pods in roles.items()}
    short = [role for role, pods in roles.items() if reachable[role] < pods.wanted]
    if not short:
        if asleep := [role for role in at_zero if role in sleepers]:
            return ReadyCondition(
                Reason.SCALED_TO_ZERO, f"no pods of {', '.join(asleep)} until requests need them"
            )
        return ReadyCondition(Reason.SERVING, "every pod is ready")

    waiting = f"waiting for pods of {', '.join(short)}"
    empty = [role for role in short if not reachable[role]]
    if before and not empty:
        detail = f"; {cause.reason}: {cause.message}" if cause else ""
        return ReadyCondition(Reason.DEGRADED, waiting + detail, cause.reason if cause else None)
    if before and not cause and all(role in sleepers and _was_asleep(before, role) for role in empty):
        return ReadyCondition(Reason.WAKING, waiting)
    return cause or ReadyCondition(Reason.PODS_NOT_READY, waiting)


def _was_asleep(status: PoolStatus, role: Role) -> bool:
    counts: RoleStatus | None = getattr(status, role)
    ready = recorded_ready(status)
    return (counts is not None and not counts.wanted) or (ready is not None and ready.reason == Reason.WAKING)


def recorded_ready(status: PoolStatus) -> PoolCondition | None:
    return next((condition for condition in status.conditions if condition.type == READY), None)


def is_ready(status: PoolStatus, generation: int) -> bool:
    ready = recorded_ready(status)
    return ready is not None and ready.status == "True" and ready.observed_generation == generation


def owned_status(status: PoolStatus) -> PoolStatus:
    """Without what the other loops and other controllers write, which applying it would take from them."""
    by_type = {condition.type: condition for condition in status.conditions}
    conditions = [by_type[kind] for kind in _OWN_CONDITIONS if kind in by_type]
    return status.model_copy(update={"conditions": conditions, "autoscaling": None, "tool_sources": None})


def next_status(
    previous: PoolStatus,
    generation: int,
    verdict: ReadyCondition,
    roles: Mapping[Role, ReplicaCounts],
    endpoint: str,
    now: str,
    findings: Sequence[ConditionUpdate] = (),
) -> PoolStatus:
    """Equal to `own_part(previous)` if nothing has changed. A condition with no finding stays as it is."""
    conditions = {condition.type: condition for condition in previous.conditions}
    for finding in (ConditionUpdate(READY, verdict.ready, verdict.reason.value, verdict.message), *findings):
        old = conditions.get(finding.type)
        state: Literal["True", "False"] = "True" if finding.holds else "False"
        conditions[finding.type] = PoolCondition(
            type=finding.type,
            status=state,
            reason=finding.reason,
            message=finding.message[:_MAX_MESSAGE],
            last_transition_time=old.last_transition_time if old and old.status == state else now,
            observed_generation=generation,
        )
    counts = {role: RoleStatus.of(ready=pods.ready, wanted=pods.wanted) for role, pods in roles.items()}
    return PoolStatus(
        observed_generation=generation,
        conditions=[conditions[kind] for kind in _OWN_CONDITIONS if kind in conditions],
        endpoint=endpoint,
        image=previous.image,
        pod_version=previous.pod_version,
        transports=previous.transports,
        models=previous.models,
        prefill=counts.get("prefill"),
        decode=counts.get("decode"),
        tools=counts.get("tools"),
        gateway=counts.get("gateway"),
    )
