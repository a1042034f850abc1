"""Kubernetes objects: the kinds that the operator uses, references to objects, and their conditions.

Each kind is named with its API group, because the Gateway API has an InferencePool too.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tercet_core.resources.accelerator import ACCELERATOR_KIND, ACCELERATOR_PLURAL
from tercet_core.resources.base import API_VERSION
from tercet_core.resources.pool import POOL_KIND, POOL_PLURAL
from tercet_operator.kube.names import POOL_LABEL

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as decoded JSON."""


@dataclass(frozen=True)
class Kind:
    """A Kubernetes resource type, and how to list it."""

    api_version: str
    name: str
    plural: str
    label_selector: str = POOL_LABEL
    """The API server sends only the objects that match."""
    namespaced: bool = True
    served_since: str | None = None
    """The release of Kubernetes that brought it, if a supported cluster may lack it."""


POOL = Kind(API_VERSION, POOL_KIND, POOL_PLURAL, label_selector="")
ACCELERATOR = Kind(API_VERSION, ACCELERATOR_KIND, ACCELERATOR_PLURAL, label_selector="", namespaced=False)
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets")
SERVICE = Kind("v1", "Service", "services")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
SECRET = Kind("v1", "Secret", "secrets")
POD = Kind("v1", "Pod", "pods")
ENDPOINT_SLICE = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")
JOB = Kind("batch/v1", "Job", "jobs")
CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
CLAIM_TEMPLATE = Kind(
    "resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates", served_since="1.34"
)
EVENT = Kind("v1", "Event", "events", label_selector="")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases", label_selector="")

RENDERED = (
    DEPLOYMENT,
    SERVICE,
    CONFIG_MAP,
    Kind("v1", "ServiceAccount", "serviceaccounts"),
    Kind("rbac.authorization.k8s.io/v1", "Role", "roles"),
    Kind("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings"),
    Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
    Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"),
    CLAIM_TEMPLATE,
)
WATCHED = (POOL, ACCELERATOR, *RENDERED, STATEFUL_SET, JOB, SECRET, POD, ENDPOINT_SLICE)

_BY_NAME = {kind.name: kind for kind in (*WATCHED, LEASE)}


class ObjectRef(NamedTuple):
    """The kind, namespace and name of one object."""

    kind: Kind
    namespace: str | None
    name: str

    @classmethod
    def of(cls, obj: Object) -> Self:
        return cls(_BY_NAME[obj["kind"]], obj["metadata"].get("namespace"), obj["metadata"]["name"])

    def __str__(self) -> str:
        return f"{self.kind.name} {self.namespace}/{self.name}"


def condition_of(obj: Object, condition_type: str) -> Object:
    """A live object's condition of that type. Empty if it has none."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((condition for condition in conditions if condition["type"] == condition_type), {})


def has_terminated(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def is_pod_ready(pod: Object) -> bool:
    return condition_of(pod, "Ready").get("status") == "True"
