"""The shapes that all roles share: a child's metadata, a Deployment and a Service."""

from typing import Any

from tercet_core.errors import ManifestError
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.role import RoleSpec
from tercet_operator.kube import names
from tercet_operator.kube.names import Role
from tercet_operator.render import isolation
from tercet_operator.render.patch import patch_template
from tercet_operator.render.pod_version import pod_version

Object = dict[str, Any]


def condition_of(obj: Object, condition_type: str) -> Object:
    """That condition of a live object. Empty if it has none."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((condition for condition in conditions if condition["type"] == condition_type), {})


def child(
    pool: InferencePool, role: Role, api_version: str, kind: str, *, name: str | None = None, **fields: object
) -> Object:
    """An object that belongs to the pool. A pool read from a file may lack a namespace and a uid."""
    owner = pool.metadata
    metadata: Object = {"name": name or names.child_name(owner.name, role)}
    if owner.namespace:
        metadata["namespace"] = owner.namespace
    metadata["labels"] = names.labels(owner.name, role)
    if owner.uid:
        metadata["ownerReferences"] = [
            {
                "apiVersion": pool.api_version,
                "kind": pool.kind,
                "name": owner.name,
                "uid": owner.uid,
                "controller": True,
                "blockOwnerDeletion": True,
            }
        ]
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def pod_template(pool: InferencePool, role: Role, spec: RoleSpec, pod: Object) -> Object:
    """Our pod with the role's `podTemplate` merged over it. The selector's labels cannot change."""
    name = pool.metadata.name
    ports = (
        port for it in (*pod["containers"], *pod.get("initContainers", ())) for port in it.get("ports", ())
    )
    port = next(it["containerPort"] for it in ports if it["name"] == "metrics")
    scrape = {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(port),
        "prometheus.io/path": "/metrics",
    }
    template: Object = {"metadata": {"labels": names.labels(name, role), "annotations": scrape}, "spec": pod}
    for patch in (spec.pod_template or {}, {"metadata": {"labels": names.selector(name, role)}}):
        template = patch_template(template, patch, f"spec.{role}.podTemplate")
    _check_slips(template, role)
    isolation.hide_processes_from_sidecars(template["spec"], pod_patch(spec))
    if pod_version(pool) > 1:
        isolation.keep_ownership_of_claims(template["spec"], pod_patch(spec))
    return template


def pod_patch(spec: RoleSpec) -> Object:
    """What `podTemplate` says of the pod's spec."""
    return (spec.pod_template or {}).get("spec") or {}


def _check_slips(template: Object, role: Role) -> None:
    """The two most common. The API server refuses them too, but in terms of the Deployment."""
    if stray := sorted(map(str, template.keys() - {"metadata", "spec"})):
        raise ManifestError(
            f"spec.{role}.podTemplate.{stray[0]}: a pod template has only metadata and spec; move it into one"
        )
    pod = template.get("spec")
    if not isinstance(pod, dict) or not isinstance(pod.get("containers"), list):
        raise ManifestError(f"spec.{role}.podTemplate.spec.containers: must be a list")
    for container in pod["containers"]:
        if container["name"] != role and "image" not in container:
            raise ManifestError(
                f"spec.{role}.podTemplate: adds the container {container['name']!r} with no image; "
                f"give it one, or name it {role} to change the role's own"
            )


def deployment(pool: InferencePool, role: Role, spec: RoleSpec, template: Object, *, surge: bool) -> Object:
    """Without `surge`, a pod stops before its replacement starts, so that it can have the same device."""
    rolling = {"maxSurge": "25%", "maxUnavailable": 0} if surge else {"maxSurge": 0, "maxUnavailable": 1}
    fields = {
        **({} if spec.replicas is None else {"replicas": spec.replicas}),
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": names.selector(pool.metadata.name, role)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling},
        "template": template,
    }
    return child(pool, role, "apps/v1", "Deployment", spec=fields)


def surges(obj: Object) -> bool:
    return obj["kind"] == "Deployment" and bool(obj["spec"]["strategy"]["rollingUpdate"]["maxSurge"])


def service(
    pool: InferencePool,
    role: Role,
    port_name: str,
    port: int,
    *,
    name: str | None = None,
    target: str | int | None = None,
    **fields: object,
) -> Object:
    spec = {
        **fields,
        "selector": names.selector(pool.metadata.name, role),
        "ports": [{"name": port_name, "port": port, "targetPort": target or port_name}],
    }
    return child(pool, role, "v1", "Service", name=name, spec=spec)
