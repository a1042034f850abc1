"""The names and labels of a pool's children. Every reference to a child gets its name here.

Nothing is shortened: a pool's name is limited, at admission, so that each of these fits.
"""

from typing import Literal

from tercet_core.resources.base import GROUP
from tercet_core.settings.process import HTTP_PORT

Role = Literal["prefill", "decode", "tools", "gateway"]
ROLES: tuple[Role, ...] = ("prefill", "decode", "gateway")
"""Those that every pool has."""
ALL_ROLES: tuple[Role, ...] = (*ROLES, "tools")

POOL_LABEL = f"{GROUP}/pool"
ROLE_LABEL = f"{GROUP}/role"
FETCH = "fetch"
"""The role label of the Job that fetches models."""


def child_name(pool: str, role: Role) -> str:
    """Names a role's Deployment and what goes with it. Only the gateway's Service is named after the pool."""
    return f"{pool}-{role}"


def fetch_job_name(pool: str, digest: str) -> str:
    return f"{pool}-{FETCH}-{digest[:6]}"


def keys_secret_name(pool: str) -> str:
    return f"{pool}-api-keys"


def members_secret_name(pool: str) -> str:
    return f"{pool}-members"


def certificate_secret_name(pool: str) -> str:
    return f"{pool}-members-tls"


def host(pool: str, namespace: str) -> str:
    return f"{pool}.{namespace}.svc"


def endpoint(pool: str, namespace: str) -> str:
    return f"http://{host(pool, namespace)}:{HTTP_PORT}"


def selector(pool: str, role: str) -> dict[str, str]:
    """A Deployment's selector cannot be changed, so nothing that can be edited may enter it."""
    return {POOL_LABEL: pool, ROLE_LABEL: role}


def labels(pool: str, role: str) -> dict[str, str]:
    return selector(pool, role) | {
        "app.kubernetes.io/name": "tercet",
        "app.kubernetes.io/instance": pool,
        "app.kubernetes.io/component": role,
        "app.kubernetes.io/managed-by": "tercet-operator",
    }
