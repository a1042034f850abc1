"""Renders what the pods of all workloads share. They pass the `restricted` Pod Security Standard."""

import math
from collections.abc import Sequence
from pathlib import Path

from tercet_core.engines.driver import STARTUP_SECONDS
from tercet_core.errors import FieldError, FieldPath
from tercet_core.resources.accelerator import AcceleratorScheduling
from tercet_core.resources.role import RoleSpec
from tercet_core.settings.process import METRICS_PORT, SETTINGS_VARIABLE, Settings
from tercet_operator.kube.kinds import Object
from tercet_operator.render.isolation import MODELS_VOLUME
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.workloads import Workload

ALL_ADDRESSES = "0.0.0.0"
USER_ID = 65532
MODEL_CACHE = "/var/cache/tercet/models"

_EXIT_SECONDS = 5
_HANDLER_SECONDS = 2
"""A pod that is deleted as it starts gets SIGTERM at once, and process 1 misses it until it has a handler."""
MAX_VARIABLE_BYTES = 128 * 1024 - 1
"""Linux starts no program with a longer `NAME=value`."""


def container(
    workload: Workload,
    image: str,
    *,
    args: Sequence[str],
    env: Sequence[Object] = (),
    port: tuple[str, int],
    writes_models: bool = False,
) -> Object:
    """The workload's main container. `image` is used if its spec names none."""
    pool, role, spec = workload.pool, workload.role, workload.spec
    has_models = role != "tools"
    models: Object = {"name": MODELS_VOLUME, "mountPath": MODEL_CACHE}
    if pool.spec.model_cache and pod_features(pool).read_only_models and not writes_models:
        models["readOnly"] = True
    return {
        "name": role,
        "image": spec.image or image,
        "command": ["tercet"],
        "args": [literal(argument) for argument in args],
        "env": [
            *([{"name": "HF_HOME", "value": MODEL_CACHE}] if has_models else []),
            *env,
            *(entry.to_dict() for entry in pool.spec.env),
        ],
        "ports": [{"name": name, "containerPort": it} for name, it in (port, ("metrics", METRICS_PORT))],
        "resources": _resources(spec),
        "volumeMounts": [*([models] if has_models else []), {"name": "tmp", "mountPath": "/tmp"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }


def main_container(workload: Workload, pod: Object) -> Object | None:
    """The role's own container in a merged pod. None if its `podTemplate` has removed it."""
    return next((it for it in pod["containers"] if it["name"] == workload.role), None)


def inherited_fields(main: Object, *more: str) -> Object:
    """What a sidecar or an init container takes from the main container. `more` names further fields."""
    names = ("imagePullPolicy", "securityContext", "terminationMessagePolicy", *more)
    return {name: main[name] for name in names if name in main}


def literal(text: str) -> str:
    """Escapes an argument or a variable's value, in which Kubernetes would expand $(NAME)."""
    return text.replace("$", "$$")


def settings_variable(settings: Settings, path: FieldPath) -> Object:
    """`path` is the field to blame if the settings are too long."""
    text = settings.to_json()
    check_size(f"{SETTINGS_VARIABLE}={text}", MAX_VARIABLE_BYTES, path, "a pod's variable")
    return {"name": SETTINGS_VARIABLE, "value": literal(text)}


def check_size(text: str, limit: int, path: FieldPath, holder: str) -> None:
    if (size := len(text.encode())) > limit:
        message = f"the settings take {size:,} bytes, and {holder} holds {limit:,}"
        raise FieldError(path, message, "shorten them, or split the pool")


def probes(*, alive: Object, ready: Object) -> Object:
    """Liveness counts only once the start-up probe has passed, so a slow load is never taken for a hang."""
    alive = alive | {"terminationGracePeriodSeconds": _EXIT_SECONDS}  # A stuck process cannot drain.
    return {
        "startupProbe": alive | _every(2, failures=STARTUP_SECONDS // 2),
        "readinessProbe": ready | _every(2, failures=3),
        "livenessProbe": alive | _every(10, failures=3),
    }


def pod(workload: Workload, main: Object, *, stop_seconds: float) -> Object:
    """`stop_seconds` is the longest that the container takes to finish its work when it is told to stop."""
    pool, image_pull, cache = workload.pool, workload.image_pull, workload.pool.spec.model_cache
    models = {"persistentVolumeClaim": {"claimName": cache.claim_name}} if cache else {"emptyDir": {}}
    volumes: Object = {MODELS_VOLUME: models, "tmp": {"emptyDir": {}}}
    if pod_features(pool).runs_as_pid_1 and "lifecycle" not in main:
        main = main | {"lifecycle": {"preStop": {"sleep": {"seconds": _HANDLER_SECONDS}}}}
        stop_seconds += _HANDLER_SECONDS
    spec: Object = {
        # Otherwise each Service in the namespace sets variables, which can collide with a program's own.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(stop_seconds) + _EXIT_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "fsGroup": USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [main | ({"imagePullPolicy": image_pull.policy} if image_pull.policy else {})],
        "volumes": [{"name": mount["name"], **volumes[mount["name"]]} for mount in main["volumeMounts"]],
    }
    if not pod_features(pool).runs_as_pid_1:
        spec["shareProcessNamespace"] = True
    if image_pull.secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in image_pull.secrets]
    return spec


def mount(pod: Object, name: str, folder: Path | str, source: Object, *, read_only: bool = True) -> None:
    """Mounts a volume as a whole folder, because Kubernetes never updates a file that is mounted alone."""
    pod["volumes"].append({"name": name, **source})
    access = {"readOnly": True} if read_only else {}
    pod["containers"][0]["volumeMounts"].append({"name": name, "mountPath": str(folder), **access})


def place(pod: Object, scheduling: AcceleratorScheduling) -> None:
    """Restricts the pod to the nodes of an AcceleratorClass."""
    if scheduling.node_selector:
        pod["nodeSelector"] = scheduling.node_selector
    if scheduling.tolerations:
        pod["tolerations"] = [toleration.to_dict() for toleration in scheduling.tolerations]


def _resources(spec: RoleSpec) -> Object:
    given = spec.resources.to_dict() if spec.resources else {}
    resources = {section: amounts for section, amounts in given.items() if amounts}
    # With a limit, Kubernetes requests that much. Our default could be more than the limit.
    if not any("cpu" in amounts for amounts in resources.values()):
        resources.setdefault("requests", {})["cpu"] = "100m"
    return resources


def _every(seconds: int, *, failures: int) -> Object:
    return {"periodSeconds": seconds, "timeoutSeconds": 5, "failureThreshold": failures}
