"""Who may connect to workers: a second guard beside the pool's secret, and NIXL's only one.

Gateways get no policy. Policies only add to each other, so one that admitted every client could not be
narrowed by the pool's owner.
"""

from tercet_core.resources.pool import InferencePool
from tercet_core.resources.scaling import ScalableRole
from tercet_core.settings.process import GRPC_PORT, HTTP_PORT, MCP_PORT, METRICS_PORT, WorkerRole
from tercet_operator.kube import names
from tercet_operator.render.objects import Object, child

_METRICS_NAMESPACES = ["monitoring"]


def network_policies(pool: InferencePool, role: ScalableRole) -> list[Object]:
    if not pool.spec.network_policy.enabled:
        return []
    if role == "tools":
        ingress = _tools_ingress(pool)
    else:
        ingress = _vllm_ingress(pool, role) if pool.spec.engine == "vllm" else _own_ingress(pool)
    spec = {**_pods(pool, role), "policyTypes": ["Ingress"], "ingress": ingress}
    return [child(pool, role, "networking.k8s.io/v1", "NetworkPolicy", spec=spec)]


def _tools_ingress(pool: InferencePool) -> list[Object]:
    return [
        {"from": [_pods(pool, "gateway")], "ports": _tcp(GRPC_PORT, MCP_PORT)},
        {"ports": _tcp(METRICS_PORT)},
    ]


def _own_ingress(pool: InferencePool) -> list[Object]:
    """Any worker may fetch pages from any other, on a port that the system picks. Tools may not."""
    return [{"from": [_pods(pool, caller) for caller in names.ROLES]}, {"ports": _tcp(METRICS_PORT)}]


def _vllm_ingress(pool: InferencePool, role: WorkerRole) -> list[Object]:
    """Without mutual TLS, the port with the metrics also takes requests, so not everyone may scrape it.

    With it, the metrics have their own port. Both are admitted, since a pool can have pods of both kinds.
    """
    given = pool.spec.vllm.metrics_namespaces if pool.spec.vllm else None
    scrapers = [
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
        for namespace in (_METRICS_NAMESPACES if given is None else given)
    ]
    return [
        {"from": [_pods(pool, "gateway"), *scrapers], "ports": _tcp(HTTP_PORT, METRICS_PORT)},
        # Beside NIXL's side channel, UCX connects in both directions, on ports that it picks.
        {"from": [_pods(pool, "decode" if role == "prefill" else "prefill")]},
    ]


def _pods(pool: InferencePool, role: names.Role) -> Object:
    return {"podSelector": {"matchLabels": names.selector(pool.metadata.name, role)}}


def _tcp(*ports: int) -> list[Object]:
    return [{"protocol": "TCP", "port": port} for port in ports]
