"""Renders the NetworkPolicies that limit who may connect to workers.

They are a second guard beside the pool's secret, and the only one for a third-party server's KV transfers.
Gateways get no policy: policies only add to each other, so a user could not narrow one that admits everyone.
"""

from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.group import worker_groups
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import GRPC_PORT, MCP_PORT, METRICS_PORT
from tercet_operator.kube import names
from tercet_operator.kube.kinds import Object
from tercet_operator.render.workloads import Workload, owned_object


def network_policies(workload: Workload, ingress: list[Object]) -> list[Object]:
    """The workload's policy, unless the pool turns them off."""
    return _policies(workload.pool, workload.name, ingress)


def peers_policies(pool: InferencePool, group: str) -> list[Object]:
    """Admits a group's pods to each other on any port, since a replica's ranks use ports that they pick."""
    return _policies(
        pool, group, [{"from": [_pods(pool, group)]}], names.peers_name(pool.metadata.name, group)
    )


def _policies(pool: InferencePool, workload: str, ingress: list[Object], name: str = "") -> list[Object]:
    spec = {**_pods(pool, workload), "policyTypes": ["Ingress"], "ingress": ingress}
    policy = owned_object(pool, workload, "networking.k8s.io/v1", "NetworkPolicy", name, spec=spec)
    return [policy] if pool.spec.network_policy.enabled else []


def tools_ingress(pool: InferencePool) -> list[Object]:
    return [
        {"from": [_pods(pool, "gateway")], "ports": _tcp(GRPC_PORT, MCP_PORT)},
        {"ports": _tcp(METRICS_PORT)},
    ]


def worker_ingress(driver: EngineDriver) -> list[Object]:
    """KV transfers use ports that the system picks, so a worker's peers may connect to any port."""
    pool, namespaces = driver.pool, driver.metrics_namespaces()
    groups, gateway = worker_groups(pool.spec), _pods(pool, "gateway")
    if namespaces is None:
        peers = [_pods(pool, group.name) for group in groups]
        return [{"from": [*peers, gateway]}, {"ports": _tcp(METRICS_PORT)}]
    labels = ({"kubernetes.io/metadata.name": name} for name in namespaces)
    scrapers = [{"namespaceSelector": {"matchLabels": it}} for it in labels]
    return [
        # Metrics are on the request port, or with the TLS proxy on their own. A pool can have both at once.
        {"from": [gateway, *scrapers], "ports": _tcp(driver.port, METRICS_PORT)},
        {"from": [_pods(pool, group.name) for group in groups if group.role != driver.group.role]},
    ]


def _pods(pool: InferencePool, workload: str) -> Object:
    return {"podSelector": {"matchLabels": names.selector(pool.metadata.name, workload)}}


def _tcp(*ports: int) -> list[Object]:
    return [{"protocol": "TCP", "port": port} for port in ports]
