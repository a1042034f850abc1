"""Adapts a pod that `podTemplate` puts on its node's network, as RDMA often needs.

Such a pod has its node's address, ports and loopback, and NetworkPolicies need not apply to it.
"""

from tercet_core.engines.driver import EngineDriver
from tercet_core.errors import FieldError
from tercet_core.resources.pool import PoolSpec
from tercet_core.resources.role import RoleSpec
from tercet_operator.kube.kinds import Object
from tercet_operator.render.pod_version import pod_features


def uses_host_network(spec: RoleSpec | PoolSpec) -> bool:
    match spec.pod_template:
        case {"spec": {"hostNetwork": True}}:
            return True
    return False


def keep_cluster_dns(pod: Object) -> None:
    """By default it would use its node's resolver, which knows no Service and no other pod."""
    if pod.get("hostNetwork"):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")


def refuse_unguarded_ports(driver: EngineDriver) -> None:
    """A third-party server's KV transfers have no guard but the policy, so the manifest must give that up."""
    pool, group = driver.pool, driver.group
    exposed = driver.http_server and group.enabled and uses_host_network(group.spec)
    if exposed and pool.spec.network_policy.enabled and pod_features(pool).guards_host_network:
        owner = ("spec",) if uses_host_network(pool.spec) else group.path
        raise FieldError(
            (*owner, "podTemplate", "spec", "hostNetwork"),
            "NetworkPolicies do not protect such pods, so anyone who reaches their nodes could read KV",
            "remove it, or firewall the nodes and set networkPolicy.enabled to false",
        )
