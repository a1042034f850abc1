"""Computes the conditions `Encrypted`, `PodNetwork` and `TenantsValid`. No I/O."""

from typing import NamedTuple

from tercet_core.engines.group import with_tasks, worker_groups
from tercet_core.engines.registry import DRIVERS
from tercet_core.resources.pool import InferencePool
from tercet_core.runtime.api_keys import shared_key_errors, unknown_tenant_errors
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.defaults import recorded_tasks
from tercet_operator.render.host_network import uses_host_network
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.transports import PLAINTEXT, transports_of

ENCRYPTED, POD_NETWORK, TENANTS_VALID = "Encrypted", "PodNetwork", "TenantsValid"
GATEWAYS_SILENT = "GatewaysSilent"
_BETWEEN_PODS = "prompts, KV and the pool's secret between its pods"
_WITHIN_REPLICAS = "tokens and activations between the pods of a replica"


class ConditionUpdate(NamedTuple):
    """The new value of one of a pool's conditions."""

    type: str
    holds: bool
    reason: str
    message: str
    warns: bool = False
    """Whether it needs a user's action, and so gets a warning Event."""


def encrypted_condition(
    pool: InferencePool, *, changing: bool, plaintext_pods: bool = False
) -> ConditionUpdate:
    """The message lists all that is not encrypted, also when the condition is true."""
    spec, reason, advice = pool.spec, "MutualTls", ""
    plain = []
    listed = PLAINTEXT in transports_of(pool).gateways
    if listed or plaintext_pods:
        plain.append(_BETWEEN_PODS)
        if changing or not listed:
            reason = "Changing"
        elif not spec.mutual_tls.enabled:
            reason = "Disabled"
        elif not pod_features(pool).default_tls:
            reason, advice = "OlderImage", ". Mutual TLS begins when the pool's image is replaced"
        else:
            reason = GATEWAYS_SILENT
            advice = (
                ". Mutual TLS waits for gateways that have a current image, and that the operator can reach"
            )
    elif plaintext_kv := _plaintext_kv(pool):
        reason = "PlaintextKvTransfer"
        plain += plaintext_kv
    plain += ["clients' connections to the gateway, with their API keys", "metrics"]
    servers = spec.tools.mcp_servers if spec.tools else []
    plain += [f"calls to the MCP server {it.name}" for it in servers if (it.url or "").startswith("http:")]
    message = f"not encrypted: {'; '.join(plain)}{advice}"
    return ConditionUpdate(ENCRYPTED, reason == "MutualTls", reason, message)


def _plaintext_kv(pool: InferencePool) -> list[str]:
    """What the pool's handoffs and replicas send unencrypted even with mutual TLS."""
    groups = worker_groups(with_tasks(pool, recorded_tasks(pool)).spec)
    senders = (group for group in groups if group.role == "prefill" and group.enabled)
    handoffs = {server.plaintext_kv for it in senders if (server := DRIVERS[it.engine].http_server)}
    several_pods = any(group.enabled and group.spec.nodes > 1 for group in groups)
    return sorted(handoffs) + ([_WITHIN_REPLICAS] if several_pods else [])


def pod_network_condition(pool: InferencePool) -> ConditionUpdate:
    """Whether no pod is on its node's network. Policies need not hold there."""
    spec = pool.spec
    groups = [it for it in worker_groups(spec) if it.enabled and uses_host_network(it.spec)]
    others = {"tools": spec.tools, "gateway": spec.gateway}
    exposed = [it.name for it in groups] + [
        name for name, it in others.items() if it and uses_host_network(it)
    ]
    if not exposed:
        return ConditionUpdate(POD_NETWORK, True, "OwnAddresses", "no pod uses its node's network")
    message = f"the ports of {', '.join(exposed)} are open to whatever reaches their nodes"
    if any(DRIVERS[it.engine].http_server for it in groups):
        message += ", and those for KV transfers and between ranks have no authentication"
        if not pod_features(pool).guards_host_network:
            message += ", like the servers' routes outside /v1"
    if spec.network_policy.enabled:
        message += "; NetworkPolicies may neither protect these pods nor admit their connections to others"
    return ConditionUpdate(POD_NETWORK, False, "HostNetwork", message, warns=spec.network_policy.enabled)


def tenants_valid_condition(pool: InferencePool, auth: DesiredAuth) -> ConditionUpdate | None:
    """None if the pool has keys that the operator cannot read."""
    gateway, keys = pool.spec.gateway, auth.keys
    if keys is None and auth.spec.mode != "none":
        return None
    shared = shared_key_errors(keys) if keys else []
    listed = (tenant.name for tenant in gateway.tenants)
    unknown = unknown_tenant_errors(listed, keys, has_header=bool(gateway.auth.tenant_header))
    if not shared and not unknown:
        message = "each key has one tenant, and each listed tenant exists"
        return ConditionUpdate(TENANTS_VALID, True, "Valid", message)
    reason = "SharedKey" if shared else "UnknownTenant"
    return ConditionUpdate(TENANTS_VALID, False, reason, "; ".join(shared + unknown), warns=True)
