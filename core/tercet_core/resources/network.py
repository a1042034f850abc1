"""The sections that say how a pool is reached: its Service, CORS, NetworkPolicies and mutual TLS."""

from typing import Annotated, Literal

from pydantic import Field

from tercet_core.resources.base import Map, ObjectName, Section, StringFormat, ValidationRule

_Cidr = Annotated[str, StringFormat("[0-9a-fA-F.:]+/[0-9]{1,3}", 43, "write it like 10.0.0.0/8")]
_Class = Annotated[str, StringFormat("[!-~]+", 317, "write it like example.com/internal")]
_Origin = Annotated[
    str,
    StringFormat(
        r"([*]|[a-z][-a-z0-9+.]*://([-a-z0-9._]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?)",
        300,
        "write it like https://app.example.com, in lower case and with no path, or as *",
    ),
]


class ServiceSpec(Section):
    """The Service in front of a pool's gateways."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    annotations: Map[str] = Field(default_factory=dict)
    """The Service's annotations, such as a cloud's load balancer settings."""
    labels: Map[str] = Field(default_factory=dict)
    """Extra labels for the Service."""
    node_port: int | None = Field(None, ge=1, le=65_535)
    """The port on each node. Unset: Kubernetes picks one."""
    external_traffic_policy: Literal["Cluster", "Local"] | None = None
    """`Local` keeps clients' addresses, and uses only nodes that run a gateway."""
    load_balancer_class: _Class | None = None
    """The load balancer's implementation. Kubernetes lets it change only with `type`."""
    load_balancer_source_ranges: Annotated[list[_Cidr], Field(max_length=256)] | None = None
    """The networks that may use the load balancer. Unset: all."""
    ip_family_policy: Literal["SingleStack", "PreferDualStack", "RequireDualStack"] | None = None
    """Whether the Service has an address in both families. Unset: one at first, and later as it was."""
    ip_families: Annotated[list[Literal["IPv4", "IPv6"]], Field(min_length=1, max_length=2)] | None = None
    """The Service's address families. The first cannot change later. Unset: the cluster's, in its order."""

    rules = (
        ValidationRule(
            "two ipFamilies must differ, and need the ipFamilyPolicy PreferDualStack or RequireDualStack",
            "!has(self.ipFamilies) || size(self.ipFamilies) < 2 || (self.ipFamilies[0] != self.ipFamilies[1] "
            "&& has(self.ipFamilyPolicy) && self.ipFamilyPolicy != 'SingleStack')",
            lambda it: len(both := it.ip_families or []) < 2 or (both[0] != both[1] and it.is_dual_stack),
        ),
        ValidationRule(
            "nodePort and externalTrafficPolicy need the type NodePort or LoadBalancer",
            "self.type != 'ClusterIP' || !(has(self.nodePort) || has(self.externalTrafficPolicy))",
            lambda it: it.type != "ClusterIP" or (it.node_port, it.external_traffic_policy) == (None, None),
        ),
        ValidationRule(
            "loadBalancerClass and loadBalancerSourceRanges need the type LoadBalancer",
            "self.type == 'LoadBalancer' || "
            "!(has(self.loadBalancerClass) || has(self.loadBalancerSourceRanges))",
            lambda it: (
                it.type == "LoadBalancer"
                or (it.load_balancer_class, it.load_balancer_source_ranges) == (None, None)
            ),
        ),
    )

    @property
    def is_dual_stack(self) -> bool:
        return self.ip_family_policy not in (None, "SingleStack")


class CorsSpec(Section):
    """The web pages that may call a pool's gateways from a browser."""

    origins: Annotated[list[_Origin], Field(max_length=64)] = Field(default_factory=list)
    """Each page's scheme, host and port, as `https://app.example.com`, or `*` for any. Unset: none."""


class NetworkPolicySpec(Section):
    """The NetworkPolicies that protect a pool's workers."""

    enabled: bool = True
    """Whether to create NetworkPolicies that let only the pool's own pods reach its workers."""


class MutualTlsSpec(Section):
    """Encryption and authentication between a pool's pods."""

    enabled: bool = True
    """Whether pods encrypt traffic and require certificates. A vendor's worker without TLS needs false."""
    secret_name: ObjectName | None = None
    """Your Secret with `ca.crt`, `tls.crt` and `tls.key`. Unset: the operator issues and renews them."""

    rules = (
        ValidationRule(
            "secretName has no use with enabled false; remove one of them",
            "!has(self.secretName) || self.enabled",
            lambda it: it.secret_name is None or it.enabled,
        ),
    )
