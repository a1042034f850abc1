"""Builds the settings of gateways and tool workers from a manifest. Model workers are in `engines`.

The operator and `tercet up` both call these functions, so a manifest means the same on a cluster and on one
machine. Settings never hold a Secret's value. They name its variable, which only tool workers get.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tercet_core.engines.group import worker_groups
from tercet_core.resources.pool import InferencePool, ModelSpec
from tercet_core.resources.quantity import to_bytes, to_seconds
from tercet_core.resources.tools import (
    McpHeader,
    McpServerSpec,
    McpVariable,
    SandboxSpec,
    SecretEntry,
    ToolsSpec,
)
from tercet_core.settings.process import (
    DEFAULT_MAX_PROCESSES,
    GatewaySettings,
    GatewayToolSettings,
    McpServerSettings,
    McpValue,
    ModelSettings,
    QueueSettings,
    SandboxSettings,
    ServiceWorkers,
    StaticWorkers,
    ToolSettings,
)


def gateway_settings(
    pool: InferencePool, *, host: str, workers: StaticWorkers | ServiceWorkers, keys_dir: Path | None
) -> GatewaySettings:
    """`keys_dir` holds the API keys, if the pool asks for any. With None, requests need no key."""
    auth, queue, tenants = pool.spec.gateway.auth, pool.spec.gateway.queue, pool.spec.gateway.tenants
    wait_seconds = to_seconds(queue.max_wait)
    always_running = {group.role for group in worker_groups(pool.spec) if group.min_replicas}
    return GatewaySettings(
        pool=pool.metadata.name,
        models=tuple(it for model in pool.spec.models for it in _served_names(model)),
        host=host,
        drain_seconds=to_seconds(pool.spec.drain_timeout),
        engine=pool.spec.engine,
        workers=workers,
        keys_dir=keys_dir if auth.mode == "apiKey" else None,
        tenant_header=auth.tenant_header,
        header_in_metrics=auth.header_in_metrics,
        cors_origins=tuple(map(_as_browsers_write, pool.spec.gateway.cors.origins)),
        flex_tenants=tuple(it.name for it in tenants if it.service_tier == "flex"),
        tenant_caps={it.name: it.max_concurrency for it in tenants if it.max_concurrency},
        queue=QueueSettings(requests=queue.requests, tokens=queue.tokens, wait_seconds=wait_seconds),
        ttft_slo_seconds=to_seconds(pool.spec.slo.ttft),
        tpot_slo_seconds=to_seconds(pool.spec.slo.tpot),
        expects_prefill="prefill" in always_running,
        wakes="decode" not in always_running,
        tools=_gateway_tools(pool.spec.tools) if pool.spec.tools else GatewayToolSettings(),
    )


def _as_browsers_write(origin: str) -> str:
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _gateway_tools(tools: ToolsSpec) -> GatewayToolSettings:
    return GatewayToolSettings(
        builtin=tuple(tools.builtin),
        servers={server.name: server.url for server in tools.mcp_servers},
        max_calls=tools.max_calls,
        loop_seconds=to_seconds(tools.loop_timeout),
    )


def tool_settings(pool: InferencePool, *, host: str, scratch_dir: Path | None = None) -> ToolSettings:
    tools = pool.spec.tools
    assert tools
    variables = secret_variables(tools)
    return ToolSettings(
        pool=pool.metadata.name,
        host=host,
        drain_seconds=to_seconds(pool.spec.drain_timeout),
        builtin=tuple(tools.builtin),
        sandbox=sandbox_settings(tools),
        scratch_dir=scratch_dir if tools.builtin else None,
        concurrency=tools.concurrency,
        servers=tuple(_server(server, variables) for server in tools.mcp_servers),
    )


def sandbox_settings(tools: ToolsSpec) -> SandboxSettings:
    limits = tools.sandbox or SandboxSpec()
    return SandboxSettings(
        seconds=to_seconds(limits.timeout),
        memory_bytes=to_bytes(limits.memory),
        output_bytes=to_bytes(limits.output),
        processes=limits.processes,
        disk_bytes=to_bytes(limits.disk),
    )


def extra_tenant_processes(tools: ToolsSpec) -> int:
    """The most MCP processes that a worker runs for tenants, beyond one for each command."""
    per_tenant = (it for it in tools.mcp_servers if it.command and not it.shared)
    return sum((it.max_tenants or DEFAULT_MAX_PROCESSES) - 1 for it in per_tenant)


def secret_variables(tools: ToolsSpec) -> dict[SecretEntry, str]:
    """A variable for each Secret entry. Names that would collide are numbered."""
    variables: dict[SecretEntry, str] = {}
    for server in tools.mcp_servers:
        for item in server.headers or server.env or ():
            if item.value_from and (entry := item.value_from.secret_key_ref) not in variables:
                name = plain = re.sub(r"\W", "_", f"TERCET_SECRET_{entry.name}_{entry.key}").upper()
                number = 1
                while name in variables.values():
                    name = f"{plain}_{(number := number + 1)}"
                variables[entry] = name
    return variables


def _server(server: McpServerSpec, variables: Mapping[SecretEntry, str]) -> McpServerSettings:
    return McpServerSettings(
        name=server.name,
        url=server.url,
        headers=_values(server.headers or (), variables),
        command=tuple(server.command or ()),
        env=_values(server.env or (), variables),
        timeout_seconds=to_seconds(server.timeout),
        shared=server.shared,
        max_tenants=server.max_tenants,
        paths={it.path: it.writable for it in server.paths or ()},
        confinement=server.confinement or "required",
    )


def _values(items: Iterable[McpVariable], variables: Mapping[SecretEntry, str]) -> dict[str, McpValue]:
    return {
        item.name: McpValue(
            text=item.value or (item.prefix if isinstance(item, McpHeader) else None) or "",
            variable=variables[item.value_from.secret_key_ref] if item.value_from else None,
        )
        for item in items
    }


def _served_names(model: ModelSpec) -> list[ModelSettings]:
    """To a gateway an adapter is one more model, with the tokenizer and the template of its base."""
    base = model.to_settings(with_template=True)
    return [
        base,
        *(base.model_copy(update={"name": it.name, "adapter": it.version}) for it in model.adapters),
    ]
