"""The names and labels of a pool's objects.

A workload is one Deployment of a pool: a worker group, `tools` or `gateway`. Its objects are named
`<pool>-<workload>`. No name is shortened, because admission limits a pool's name so that each one fits.
"""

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


def child_name(pool: str, workload: str) -> str:
    """The name of a workload's objects. Only the gateway's Service differs: it has the pool's name."""
    return f"{pool}-{workload}"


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
