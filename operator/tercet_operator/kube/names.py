"""The names and labels of a pool's objects.

A workload is a worker group, `tools` or `gateway`. Its objects are named `<pool>-<workload>`. Admission
limits a pool's name so that each one fits. Only the name of a replica's StatefulSet may be shortened.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal

from tercet_core.resources.base import GROUP
from tercet_core.settings.process import HTTP_PORT

Role = Literal["prefill", "decode", "tools", "gateway"]
ALL_ROLES: tuple[Role, ...] = ("prefill", "decode", "gateway", "tools")

POOL_LABEL = f"{GROUP}/pool"
ROLE_LABEL = f"{GROUP}/role"
FETCH = "fetch"
"""The role label of the Job that fetches models."""
REPLICA_LABEL = f"{GROUP}/replica"
"""On the pods of a replica of several: the name of their StatefulSet."""
POD_INDEX_LABEL = "apps.kubernetes.io/pod-index"
LEADER = {POD_INDEX_LABEL: "0"}
REPLICAS_ANNOTATION = f"{GROUP}/replicas"
"""On a group's peers' Service: how many StatefulSets the group should have."""

_MAX_STEM = 52 - len("-abcdef-99999")
"""A StatefulSet with a longer name than 52 gets no pods, because they have it in a label with a hash."""


def child_name(pool: str, workload: str) -> str:
    """The name of a workload's objects. Only the gateway's Service differs: it has the pool's name."""
    return f"{pool}-{workload}"


def peers_name(pool: str, group: str) -> str:
    """The name of the Service and the NetworkPolicy through which the pods of a group's replicas meet."""
    return f"{child_name(pool, group)}-pods"


def revision_name(pool: str, group: str, digest: str) -> str:
    """What the names of a group's StatefulSets with one template start with."""
    unique = hashlib.sha256(f"{pool}/{group}/{digest}".encode()).hexdigest()[:6]
    return f"{child_name(pool[: _MAX_STEM - len(group) - 1].rstrip('-'), group)}-{unique}"


def replica_name(revision: str, index: int) -> str:
    return f"{revision}-{index}"


def revision_of(replica: str) -> str:
    return replica.rpartition("-")[0]


def fetch_job_name(pool: str, digest: str) -> str:
    return f"{pool}-{FETCH}-{digest[:6]}"


def keys_secret_name(pool: str) -> str:
    return f"{pool}-api-keys"


def members_secret_name(pool: str) -> str:
    return f"{pool}-members"


def certificate_secret_name(pool: str) -> str:
    return f"{pool}-members-tls"


def host(pool: str, namespace: str | None) -> str:
    """The DNS name of the pool's Service, which is also the name on its certificate."""
    return f"{pool}.{namespace or 'default'}.svc"


def endpoint(pool: str, namespace: str) -> str:
    return f"http://{host(pool, namespace)}:{HTTP_PORT}"


def selector(pool: str, workload: str) -> dict[str, str]:
    """A Deployment's selector is immutable, so it must not depend on any field that can be edited."""
    return {POOL_LABEL: pool, ROLE_LABEL: workload}


def workload_of(obj: Mapping[str, Any]) -> str:
    """The workload that an object's labels name. The inverse of `selector`."""
    workload: str = obj["metadata"].get("labels", {}).get(ROLE_LABEL, "")
    return workload


def labels(pool: str, workload: str) -> dict[str, str]:
    return selector(pool, workload) | {
        "app.kubernetes.io/name": "tercet",
        "app.kubernetes.io/instance": pool,
        "app.kubernetes.io/component": workload,
        "app.kubernetes.io/managed-by": "tercet-operator",
    }
