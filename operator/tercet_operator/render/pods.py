"""What the pods of every role share. As rendered, they pass the `restricted` Pod Security Standard."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tercet_core.errors import ManifestError
from tercet_core.resources.accelerator import AcceleratorScheduling
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.quantity import to_bytes
from tercet_core.resources.role import RoleSpec
from tercet_core.settings.process import METRICS_PORT, SETTINGS_VARIABLE, Settings
from tercet_operator.kube.names import Role
from tercet_operator.render.isolation import MODELS_VOLUME
from tercet_operator.render.objects import Object
from tercet_operator.render.pod_version import pod_version

ALL_ADDRESSES = "0.0.0.0"
USER_ID = 65532
MODEL_CACHE = "/var/cache/tercet/models"
STARTUP_SECONDS = 3600
"""How long a pod may take to fetch and load its models."""

_EXIT_SECONDS = 5
_HANDLER_SECONDS = 2
"""A pod that is deleted as it starts gets SIGTERM at once, and process 1 misses it until it has a handler."""
MAX_VARIABLE_BYTES = 128 * 1024 - 1
"""Linux starts no program with a longer `NAME=value`."""


@dataclass(frozen=True)
class Pulling:
    """How images are pulled. Unset, the cluster's defaults hold."""

    policy: str | None = None
    secrets: tuple[str, ...] = ()


def container(
    pool: InferencePool,
    role: Role,
    spec: RoleSpec,
    image: str,
    *,
    args: Sequence[str] = (),
    env: Sequence[Object] = (),
    port: tuple[str, int],
) -> Object:
    """The role's one container, which is named after it."""
    has_models = role != "tools"
    models: Object = {"name": MODELS_VOLUME, "mountPath": MODEL_CACHE}
    # The fetch Job has filled the claim. Only vLLM looks for further files, and keeps them there.
    if pool.spec.model_cache and pod_version(pool) > 1 and (role == "gateway" or pool.spec.engine != "vllm"):
        models["readOnly"] = True
    return {
        "name": role,
        "image": spec.image or image,
        "command": ["tercet"],
        "args": ["run", role, *args],
        "env": [
            *([{"name": "HF_HOME", "value": MODEL_CACHE}] if has_models else []),
            *env,
            *(entry.to_dict() for entry in pool.spec.env),
        ],
        "ports": [
            {"name": name, "containerPort": number} for name, number in (port, ("metrics", METRICS_PORT))
        ],
        "resources": _resources(spec),
        "volumeMounts": [*([models] if has_models else []), {"name": "tmp", "mountPath": "/tmp"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }


def literal(text: str) -> str:
    """For an argument or a variable's value, where Kubernetes would expand an unescaped $(NAME)."""
    return text.replace("$", "$$")


def settings_variable(settings: Settings, field: str) -> Object:
    """`field` is the part of the spec that can make them long."""
    text = settings.to_json()
    require_room(f"{SETTINGS_VARIABLE}={text}", MAX_VARIABLE_BYTES, field, "a pod's variable")
    return {"name": SETTINGS_VARIABLE, "value": literal(text)}


def require_room(text: str, limit: int, field: str, holder: str) -> None:
    if (size := len(text.encode())) > limit:
        raise ManifestError(
            f"{field}: the settings take {size:,} bytes, and {holder} holds {limit:,}; "
            "shorten them, or split the pool"
        )


def probes(*, alive: Object, ready: Object) -> Object:
    """Liveness counts only once the start-up probe has passed, so a slow load is never taken for a hang."""
    alive = alive | {"terminationGracePeriodSeconds": _EXIT_SECONDS}  # What is stuck will not drain.
    return {
        "startupProbe": alive | _every(2, failures=STARTUP_SECONDS // 2),
        "readinessProbe": ready | _every(2, failures=3),
        "livenessProbe": alive | _every(10, failures=3),
    }


def pod(pool: InferencePool, main: Object, pulling: Pulling, *, stop_seconds: float) -> Object:
    """`stop_seconds` is the longest that the container takes to finish its work when it is told to stop."""
    cache = pool.spec.model_cache
    models = {"persistentVolumeClaim": {"claimName": cache.claim_name}} if cache else {"emptyDir": {}}
    volumes: Object = {MODELS_VOLUME: models, "tmp": {"emptyDir": {}}}
    if pod_version(pool) > 1 and "lifecycle" not in main:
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
        "containers": [main | ({"imagePullPolicy": pulling.policy} if pulling.policy else {})],
        "volumes": [{"name": mount["name"], **volumes[mount["name"]]} for mount in main["volumeMounts"]],
    }
    if pod_version(pool) == 1:  # Its image cannot be process 1: it would miss an early SIGTERM.
        spec["shareProcessNamespace"] = True
    if pulling.secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in pulling.secrets]
    return spec


def mount(pod: Object, name: str, folder: Path, source: Object) -> None:
    """A whole folder: Kubernetes never updates a file that is mounted alone."""
    pod["volumes"].append({"name": name, **source})
    pod["containers"][0]["volumeMounts"].append({"name": name, "mountPath": str(folder), "readOnly": True})


def place(pod: Object, scheduling: AcceleratorScheduling) -> None:
    """On the nodes of an AcceleratorClass."""
    if scheduling.node_selector:
        pod["nodeSelector"] = scheduling.node_selector
    if scheduling.tolerations:
        pod["tolerations"] = [toleration.to_dict() for toleration in scheduling.tolerations]


def memory_limit(spec: RoleSpec) -> int | None:
    limit = str(spec.resources.limits.get("memory", "")) if spec.resources else ""
    return to_bytes(limit) if limit and not limit.endswith("m") else None


def _resources(spec: RoleSpec) -> Object:
    given = spec.resources.to_dict() if spec.resources else {}
    resources = {section: amounts for section, amounts in given.items() if amounts}
    # With a limit, Kubernetes requests that much. Our default could be more than the limit.
    if not any("cpu" in amounts for amounts in resources.values()):
        resources.setdefault("requests", {})["cpu"] = "100m"
    return resources


def _every(seconds: int, *, failures: int) -> Object:
    return {"periodSeconds": seconds, "timeoutSeconds": 5, "failureThreshold": failures}
