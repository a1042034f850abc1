"""A pool's workloads, and the objects that they all have: a pod template, a Deployment and a Service.

A workload is a worker group, the tool workers or the gateways. It is one Deployment, unless its replicas have
several pods (`replicas.py`).
"""

import math
from dataclasses import dataclass

from tercet_core.engines.group import worker_groups
from tercet_core.engines.registry import DRIVERS, drivers_for
from tercet_core.errors import FieldError, FieldPath
from tercet_core.models.sizing import MIB
from tercet_core.resources.accelerator import AcceleratorClass, Accelerators, find_accelerator
from tercet_core.resources.base import GROUP
from tercet_core.resources.pod_template import MAIN_CONTAINER, for_role
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.role import RoleSpec
from tercet_operator.kube import names
from tercet_operator.kube.kinds import STATEFUL_SET, Object
from tercet_operator.render import isolation
from tercet_operator.render.host_network import keep_cluster_dns
from tercet_operator.render.patch import patch_template
from tercet_operator.render.pod_version import pod_features

SURGE_ANNOTATION = f"{GROUP}/surge"
"""On a replica's StatefulSet: whether its replacement starts before it stops."""
POOL_TEMPLATE = ("spec", "podTemplate")
REVISION_HISTORY = 2
_SCHEDULE_SECONDS = 1800
"""Time for a node to join and to pull a large image."""


@dataclass(frozen=True)
class ImagePullConfig:
    """The pull policy and pull Secrets of a pool's pods. If unset, the cluster's defaults hold."""

    policy: str | None = None
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    """One workload of a pool, with the section of the spec that describes it."""

    pool: InferencePool
    image: str
    """Tercet's own image for this pool. `spec` or an engine may name another for the main container."""
    image_pull: ImagePullConfig
    name: str
    role: names.Role
    """Also the name of its main container."""
    spec: RoleSpec
    path: FieldPath


def workload_accelerators(pool: InferencePool, accelerators: Accelerators) -> dict[str, AcceleratorClass]:
    """The class of each workload but the gateway. Raises a FieldError if one is unknown."""
    classes = {driver.group.name: driver.accelerator for driver in drivers_for(pool, accelerators)}
    if pool.spec.tools:
        classes["tools"] = find_accelerator(accelerators, pool.spec.tools.accelerator, ("spec", "tools"))
    return classes


def needs_tls_proxy(pool: InferencePool) -> bool:
    """Whether some workers are third-party servers, which get mutual TLS from a sidecar."""
    return any(DRIVERS[group.engine].http_server for group in worker_groups(pool.spec))


def owned_object(
    pool: InferencePool, workload: str, api_version: str, kind: str, name: str = "", **fields: object
) -> Object:
    """An object with the pool's labels and owner reference. A pool from a file may lack namespace and uid."""
    owner = pool.metadata
    metadata: Object = {"name": name or names.child_name(owner.name, workload)}
    if owner.namespace:
        metadata["namespace"] = owner.namespace
    metadata["labels"] = names.labels(owner.name, workload)
    if owner.uid:
        reference = {"apiVersion": pool.api_version, "kind": pool.kind, "name": owner.name, "uid": owner.uid}
        metadata["ownerReferences"] = [reference | {"controller": True, "blockOwnerDeletion": True}]
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def pod_template(workload: Workload, pod: Object) -> Object:
    """Our pod with the workload's `podTemplate` merged over it. That cannot change the selector's labels."""
    identity, path = (workload.pool.metadata.name, workload.name), (*workload.path, "podTemplate")
    containers = (*pod["containers"], *pod.get("initContainers", ()))
    ports = (port for container in containers for port in container.get("ports", ()))
    scrape = {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(next(it["containerPort"] for it in ports if it["name"] == "metrics")),
        "prometheus.io/path": "/metrics",
    }
    template: Object = {"metadata": {"labels": names.labels(*identity), "annotations": scrape}, "spec": pod}
    # The role's template includes the pool's, which is first merged alone so that its errors name it.
    shared = for_role(workload.pool.spec.pod_template or {}, workload.role)
    _check_template(patch_template(template, shared, POOL_TEMPLATE), workload.role, POOL_TEMPLATE)
    for patch in (workload.spec.pod_template or {}, {"metadata": {"labels": names.selector(*identity)}}):
        template = patch_template(template, patch, path)
    _check_template(template, workload.role, path)
    _keep_class_tolerations(template["spec"], pod, shared.get("spec") or {})
    isolation.hide_processes_from_sidecars(template["spec"], pod_patch(workload.spec))
    if pod_features(workload.pool).read_only_models:
        isolation.keep_ownership_of_claims(template["spec"], pod_patch(workload.spec))
    if pod_features(workload.pool).guards_host_network:
        keep_cluster_dns(template["spec"])
    return template


def pod_patch(spec: RoleSpec) -> Object:
    """The part of `podTemplate` that patches the pod's spec."""
    return (spec.pod_template or {}).get("spec") or {}


def _keep_class_tolerations(merged: Object, ours: Object, shared: Object) -> None:
    """The pool's tolerations add to a class's, since they are written for roles on any hardware."""
    if isinstance(given := shared.get("tolerations"), list) and merged.get("tolerations") == given:
        merged["tolerations"] = [*(it for it in ours.get("tolerations", ()) if it not in given), *given]


def _check_template(template: Object, role: names.Role, path: FieldPath) -> None:
    """Refuses the most common errors. The API server would too, but in terms of the Deployment."""
    if stray := sorted(map(str, template.keys() - {"metadata", "spec"})):
        raise FieldError((*path, stray[0]), "a pod template has only metadata and spec", "move it into one")
    pod = template.get("spec")
    if not isinstance(pod, dict) or not isinstance(pod.get("containers"), list):
        raise FieldError((*path, "spec", "containers"), "must be a list")
    for container in pod["containers"]:
        if container["name"] != role and "image" not in container:
            own = MAIN_CONTAINER if path == POOL_TEMPLATE else role
            raise FieldError(
                path,
                f"adds the container {container['name']!r} with no image",
                f"give it one, or name it {own} to change the role's own",
            )


def deployment(workload: Workload, template: Object, *, surge: bool) -> Object:
    """Without `surge`, a pod stops before its replacement starts, so that it can have the same device."""
    rolling = {"maxSurge": "25%", "maxUnavailable": 0} if surge else {"maxSurge": 0, "maxUnavailable": 1}
    spec = {
        **({} if workload.spec.replicas is None else {"replicas": workload.spec.replicas}),
        "progressDeadlineSeconds": _progress_deadline(template["spec"]),
        "revisionHistoryLimit": REVISION_HISTORY,
        "selector": {"matchLabels": names.selector(workload.pool.metadata.name, workload.name)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling},
        "template": template,
    }
    return owned_object(workload.pool, workload.name, "apps/v1", "Deployment", spec=spec)


def _progress_deadline(pod: Object) -> int:
    """The longest that replacing one pod may take. After the default, 600 s, a long load counts as failed."""
    seconds = _SCHEDULE_SECONDS
    match pod:
        case {"terminationGracePeriodSeconds": int(grace)}:
            seconds += grace
    startups = [0]
    for container in pod["containers"]:
        match container:
            case {"startupProbe": {"failureThreshold": int(failures), "periodSeconds": int(period)}}:
                startups.append(failures * period)
    return min(seconds + max(startups), 2**31 - 1)


def surges(obj: Object) -> bool:
    if obj["kind"] == STATEFUL_SET.name:
        return bool(obj["metadata"]["annotations"][SURGE_ANNOTATION] == "true")
    return obj["kind"] == "Deployment" and bool(obj["spec"]["strategy"]["rollingUpdate"]["maxSurge"])


def service(workload: Workload, port_name: str, port: int, target: str | int, **fields: object) -> Object:
    spec = {
        **fields,
        "selector": names.selector(workload.pool.metadata.name, workload.name),
        "ports": [{"name": port_name, "port": port, "targetPort": target}],
    }
    return owned_object(workload.pool, workload.name, "v1", "Service", spec=spec)


def mebibytes(size: int) -> str:
    """Bytes as a Kubernetes quantity, rounded up."""
    return f"{math.ceil(size / MIB)}Mi"
