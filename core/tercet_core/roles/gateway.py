"""Builds a gateway's settings from the pool's manifest."""

from pathlib import Path

from tercet_core.engines.group import worker_groups
from tercet_core.resources.duration import to_seconds
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.tools import ToolsSpec
from tercet_core.settings.process import (
    GatewaySettings,
    GatewayToolSettings,
    QueueSettings,
    ServiceWorkers,
    StaticWorkers,
)


def gateway_settings(
    pool: InferencePool, *, host: str, workers: StaticWorkers | ServiceWorkers, keys_dir: Path | None
) -> GatewaySettings:
    """`keys_dir` holds the API keys, if the pool asks for any. With None, requests need no key."""
    auth, queue, tenants = pool.spec.gateway.auth, pool.spec.gateway.queue, pool.spec.gateway.tenants
    always_running = {group.role for group in worker_groups(pool.spec) if group.min_replicas}
    return GatewaySettings(
        pool=pool.metadata.name,
        models=tuple(model.to_settings(with_template=True) for model in pool.spec.models),
        host=host,
        drain_seconds=to_seconds(pool.spec.drain_timeout),
        engine=pool.spec.engine,
        workers=workers,
        keys_dir=keys_dir if auth.mode == "apiKey" else None,
        tenant_header=auth.tenant_header,
        header_in_metrics=auth.header_in_metrics,
        flex_tenants=tuple(it.name for it in tenants if it.service_tier == "flex"),
        tenant_caps={it.name: it.max_concurrency for it in tenants if it.max_concurrency},
        queue=QueueSettings(
            requests=queue.requests, tokens=queue.tokens, wait_seconds=to_seconds(queue.max_wait)
        ),
        ttft_slo_seconds=to_seconds(pool.spec.slo.ttft),
        tpot_slo_seconds=to_seconds(pool.spec.slo.tpot),
        expects_prefill="prefill" in always_running,
        wakes="decode" not in always_running,
        tools=_tools(pool.spec.tools) if pool.spec.tools else GatewayToolSettings(),
    )


def _tools(tools: ToolsSpec) -> GatewayToolSettings:
    return GatewayToolSettings(
        builtin=tuple(tools.builtin),
        servers={server.name: server.url for server in tools.mcp_servers},
        max_calls=tools.max_calls,
        loop_seconds=to_seconds(tools.loop_timeout),
    )
