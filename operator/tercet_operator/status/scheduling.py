"""Explains why a pod has no node, from its gates, its claims and the scheduler's message. No I/O."""

import re

from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.quantity import to_bytes
from tercet_operator.kube.kinds import Object, condition_of
from tercet_operator.render.device_claims import DEVICES
from tercet_operator.status.ready import Reason

Cause = tuple[Reason, str]

_KUEUE = "kueue.x-k8s.io"
_PREEMPTION = re.compile(r" (?:no new claims|still not schedulable|deallocation of|preemption:)")
_CLAIM_ERROR = re.compile(r'running "DynamicResources" \w+ plugin: (?:claim [^ :,]+[:,] )?(.*)', re.DOTALL)
"""The claim's name is left out, because it differs for each pod."""


def scheduling_cause(pod: Object, accelerator: AcceleratorClass | None) -> Cause | None:
    """None if the pod has a node, or nothing is known to keep it from one."""
    condition = condition_of(pod, "PodScheduled")
    message = _PREEMPTION.split(condition.get("message", ""))[0]
    if gates := [gate["name"] for gate in pod.get("spec", {}).get("schedulingGates", ())]:
        return Reason.PODS_NOT_READY, _gated(pod, gates)
    if condition.get("reason") == "Unschedulable":
        return _unschedulable(pod, accelerator, message)
    if condition.get("reason") == "SchedulerError" and (error := _CLAIM_ERROR.match(message)):
        return Reason.UNSCHEDULABLE, f"a claim for devices cannot be allocated: {error[1]}"
    # The scheduler passes over a pod whose claim does not exist, and reports nothing.
    unseen = not condition or condition.get("reason") == "SchedulingGated"
    if unseen and (awaited := _awaited_claims(pod)):
        return Reason.PODS_NOT_READY, f"a pod is not scheduled until its namespace has {awaited}"
    return None


def _gated(pod: Object, gates: list[str]) -> str:
    if f"{_KUEUE}/admission" in gates:
        queue = pod["metadata"].get("labels", {}).get(f"{_KUEUE}/queue-name")
        return (
            f"a pod waits for Kueue to admit it{f' from the queue {queue}' if queue else ''}; "
            f"`kubectl describe workloads.{_KUEUE}` says what the queue lacks"
        )
    if f"{_KUEUE}/topology" in gates:
        return (
            f"Kueue has admitted a pod, and holds it with the gate {_KUEUE}/topology until it has placed it"
        )
    return f"a pod is not scheduled until a controller removes its gate {', and '.join(gates)}"


def _awaited_claims(pod: Object) -> str:
    made = {it["name"] for it in pod.get("status", {}).get("resourceClaimStatuses", ())}
    return " and ".join(
        f"the ResourceClaim {claim['resourceClaimName']}"
        if "resourceClaimName" in claim
        else f"a claim from the ResourceClaimTemplate {claim['resourceClaimTemplateName']}"
        for claim in pod.get("spec", {}).get("resourceClaims", ())
        if claim["name"] not in made
    )


def _unschedulable(pod: Object, accelerator: AcceleratorClass | None, message: str) -> Cause:
    if re.search(r'persistentvolumeclaim "[^"]*" not found', message):
        return Reason.MISSING_CLAIM, message
    if accelerator and (lacking := _lacking(pod, accelerator, message)):
        name = accelerator.metadata.name
        return Reason.NO_ACCELERATOR, f"no node has {lacking} for the accelerator {name} ({message})"
    if re.search(r"cannot allocate all claims|device class \S+ does not exist", message):
        claims = ", ".join(claim["name"] for claim in pod.get("spec", {}).get("resourceClaims", ()))
        return Reason.NO_ACCELERATOR, f"no node has free devices for a pod's claims: {claims} ({message})"
    if "didn't have free ports" in message:
        advice = "a node fits only one pod with hostNetwork or the same hostPort"
        return Reason.UNSCHEDULABLE, f"{advice} ({message})"
    return Reason.UNSCHEDULABLE, message


def _lacking(pod: Object, accelerator: AcceleratorClass, message: str) -> str | None:
    scheduling, spec = accelerator.spec.scheduling, pod.get("spec", {})
    device, selector = scheduling.device_name, scheduling.node_selector
    if device and f"Insufficient {device}" in message:
        limits = [it.get("resources", {}).get("limits", {}) for it in spec.get("containers", [])]
        asked = sum(to_bytes(str(it.get(device, 0))) for it in limits)  # The API server writes 1000 as 1k.
        return f"{asked if asked > 1 else 'a'} free {device}"
    if f"device class {device} does not exist" in message:
        return f"the DeviceClass {device}"
    if "cannot allocate all claims" in message:
        # The scheduler does not say which claim, so the class is blamed only if the pod has no other.
        if scheduling.device_class_name and [it["name"] for it in spec.get("resourceClaims", ())] == [
            DEVICES
        ]:
            matching = " that match deviceSelectors" if scheduling.device_selectors else ""
            return f"enough free devices of the DeviceClass {device}{matching}"
        return None
    # The scheduler counts resources and ports only on nodes that match.
    if selector and "node affinity/selector" in message and not re.search("Insufficient|free ports", message):
        labels = ", ".join(f"{key}={value}" for key, value in selector.items())
        return f"the labels {labels} and {device}" if device else f"the labels {labels}"
    return None
