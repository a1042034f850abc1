"""Diagnoses why pods are not ready, from their status and from Kubernetes' messages. No I/O.

A diagnosis stays the same through a pod's restarts and back-offs, so a broken pool causes no more status
writes than a healthy one.
"""

import re
from collections.abc import Iterable, Iterator

from tercet_core.engines.images import image_advice
from tercet_core.errors import (
    EmptyCacheError,
    ManifestError,
    MissingBackendError,
    ModelNotFoundError,
    NotEnoughMemoryError,
    UnsupportedModelError,
)
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_operator.kube.kinds import Object, condition_of, has_terminated
from tercet_operator.kube.names import ALL_ROLES
from tercet_operator.render.fetchers import FETCHERS
from tercet_operator.status.ready import ReadyCondition, Reason
from tercet_operator.status.scheduling import Cause, scheduling_cause

_EXIT_CODES = {
    ManifestError.exit_code: Reason.INVALID_SPEC,
    ModelNotFoundError.exit_code: Reason.MODEL_NOT_FOUND,
    EmptyCacheError.exit_code: Reason.MODEL_NOT_FOUND,
    UnsupportedModelError.exit_code: Reason.UNSUPPORTED_MODEL,
    NotEnoughMemoryError.exit_code: Reason.OUT_OF_MEMORY,
    MissingBackendError.exit_code: Reason.MISSING_BACKEND,
}
_NO_IMAGE = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
    "RegistryUnavailable",
)
_NOT_CREATED = ("CreateContainerConfigError", "CreateContainerError")
_BACK_OFF = re.compile(r'^Back-off pulling image "[^"]*"(: \w+: )?')
_REPLICA_SET = re.compile(r'replica ?set "[^"]*-(\w+)"', re.IGNORECASE)
_ATTEMPT_PREFIX = re.compile(
    r"^(\(combined from similar events\): )?(Error creating: |create Pod .*? failed error: )?"
    r'((pods|Pod) "[^"]*" is )?'
)
"""What differs between two refusals for the same cause, such as the pod's name."""
_ERROR_LINE = "error: "
_MODEL_SIZES = "kvCache.hot.size, kvCache.warm.size, weightMemory or maxContext"
_TOOL_SIZES = "concurrency or sandbox.memory"


def diagnose(
    subject: str,
    pods: Iterable[Object],
    accelerator: AcceleratorClass | None = None,
    template: str | None = None,
) -> ReadyCondition | None:
    """What is wrong with the pods of `template` or, if it has none, with those of the newest pod's template.

    None if they are healthy, or only slow to start.
    """
    live = [pod for pod in pods if not has_terminated(pod)]
    staying = [pod for pod in live if "deletionTimestamp" not in pod["metadata"]]
    staying.sort(key=lambda pod: (pod["metadata"].get("creationTimestamp", ""), pod["metadata"]["name"]))
    templates = [_template(pod) for pod in staying]
    found = []
    for pod in staying:
        if _template(pod) == (template if template in templates else templates[-1]):
            # A pod that is stopping may be about to make the room that this one waits for.
            scheduling = scheduling_cause(pod, accelerator) if len(staying) == len(live) else None
            for reason, message in [scheduling] if scheduling else _container_faults(pod):
                if reason == Reason.MISSING_BACKEND and accelerator:
                    message += f"; {image_advice(subject, accelerator)}"
                found.append(ReadyCondition(reason, f"{subject}: {message}"))
    return most_urgent(found)


def most_urgent(causes: Iterable[ReadyCondition | None]) -> ReadyCondition | None:
    """The first fault or, if there is none, the first wait."""
    return min(filter(None, causes), key=lambda cause: not cause.fault, default=None)


def current_template(deployment: Object) -> str | None:
    """The hash of the template that is being rolled out, which only a condition's message gives.

    The newest pod need not have it: a stuck rollout still scales and replaces the pods of the old one.
    """
    named = _REPLICA_SET.search(condition_of(deployment, "Progressing").get("message", ""))
    return named[1] if named else None


def refusal(subject: str, deployment: Object) -> ReadyCondition | None:
    """Why a Deployment's pods cannot even be created: for example a quota or a Pod Security Standard."""
    failure = condition_of(deployment, "ReplicaFailure")
    return _refused(subject, failure) if failure.get("status") == "True" else None


def job_refusal(subject: str, events: Iterable[Object]) -> ReadyCondition | None:
    """Why a Job or a StatefulSet cannot create a pod. They have no condition, only `FailedCreate` Events."""
    last = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
    return _refused(subject, last) if last else None


def _refused(subject: str, failure: Object) -> ReadyCondition:
    message = _ATTEMPT_PREFIX.sub("", failure.get("message", ""))
    return ReadyCondition(Reason.PODS_REFUSED, f"{subject}: {message}")


def _template(pod: Object) -> object:
    labels = pod["metadata"].get("labels", {})
    return labels.get("pod-template-hash") or labels.get("controller-revision-hash")


def _container_faults(pod: Object) -> Iterator[Cause]:
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        if container.get("ready") and not _is_retrying_job(pod, container):
            continue
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        message = waiting.get("message", "")
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
        if waiting.get("reason") in _NO_IMAGE:
            detail = _BACK_OFF.sub("", message)
            yield Reason.IMAGE_NOT_PULLED, f"cannot pull {container['image']}: {detail}".removesuffix(": ")
        elif waiting.get("reason") in _NOT_CREATED:
            yield _not_created(message), message
        elif ended.get("exitCode"):
            yield _failure(container["name"], ended)


def _is_retrying_job(pod: Object, container: Object) -> bool:
    """A Job's container has no probe, so it counts as ready during each further try."""
    return _template(pod) is None and bool(container.get("restartCount"))


def _not_created(message: str) -> Reason:
    if re.search(r'^secret "|in Secret ', message):
        return Reason.MISSING_SECRET
    return Reason.MISSING_CONFIG_MAP if re.search(r'^configmap "|in ConfigMap ', message) else Reason.CRASHING


def _failure(container: str, ended: Object) -> Cause:
    if ended.get("reason") == "OOMKilled":
        sizes = _TOOL_SIZES if container == "tools" else _MODEL_SIZES
        return Reason.OUT_OF_MEMORY, (
            f"the container {container} was killed for lack of memory; "
            f"raise its memory limit, or lower {sizes}"
        )
    code, lines = ended["exitCode"], ended.get("message", "").strip().splitlines()
    errors = [line.removeprefix(_ERROR_LINE) for line in lines if line.startswith(_ERROR_LINE)]
    if errors and container in (*ALL_ROLES, *FETCHERS):  # A sidecar's codes mean something else.
        return _EXIT_CODES.get(code, Reason.CRASHING), "; ".join(errors)
    # A JSON line of our own log is left out: it does not explain the exit, and its time would keep changing.
    last = f": {lines[-1]}" if lines and not lines[-1].startswith("{") else ""
    return Reason.CRASHING, f"the container {container} exited with code {code}{last}"
