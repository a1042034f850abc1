"""The tool workers' objects. Their pods run a model's code, so they get no token and no model files."""

import math
from collections.abc import Mapping
from pathlib import Path

from tercet_core.engines.legacy import accelerator_for
from tercet_core.errors import ManifestError
from tercet_core.models.sizing import MIB
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.tools import ToolsSpec
from tercet_core.roles.tools import sandbox_settings, secret_variables, tool_settings
from tercet_core.settings.process import GRPC_PORT, MCP_PORT
from tercet_operator.render import credentials, disks, pods
from tercet_operator.render.budgets import budget
from tercet_operator.render.defaults import tool_memory
from tercet_operator.render.network import network_policies
from tercet_operator.render.objects import Object, deployment, pod_template, service
from tercet_operator.render.pod_version import pod_version

_SCRATCH_VOLUME = "scratch"
_SCRATCH_DIR = Path("/var/run/tercet/scratch")


def tool_objects(
    pool: InferencePool, accelerators: Mapping[str, AcceleratorClass], image: str, pulling: pods.Pulling
) -> list[Object]:
    if (tools := pool.spec.tools) is None:
        return []
    accelerator = accelerator_for(pool, "tools", accelerators)
    _check(tools, accelerator)
    pod = _pod(pool, tools, image, pulling)
    pods.place(pod, accelerator.spec.scheduling)
    template = pod_template(pool, "tools", tools, pod)
    if tools.builtin and _SCRATCH_VOLUME in disks.volumes_on_node(merged := template.get("spec", {})):
        disks.request_disk(merged, "tools", _scratch_bytes(tools), "calls")
    return [
        service(pool, "tools", "grpc", GRPC_PORT, clusterIP="None"),
        *network_policies(pool, "tools"),
        deployment(pool, "tools", tools, template, surge=True),
        budget(pool, "tools"),
    ]


def _check(tools: ToolsSpec, accelerator: AcceleratorClass) -> None:
    if device := accelerator.spec.scheduling.resource_name:
        raise ManifestError(
            f"spec.tools.accelerator: tools run on CPUs, and {tools.accelerator} is a class of {device}; "
            "use one such as cpu or intel-xeon-6"
        )
    limit, needed = pods.memory_limit(tools), tool_memory(tools, calls=1)
    if tools.builtin and limit is not None and limit < needed:
        raise ManifestError(
            "spec.tools.resources.limits.memory: one call could take the whole pod down; "
            f"set it to {math.ceil(needed / MIB)}Mi or more, or lower sandbox.memory"
        )


def _pod(pool: InferencePool, tools: ToolsSpec, image: str, pulling: pods.Pulling) -> Object:
    settings = credentials.with_credentials(
        pool, tool_settings(pool, host=pods.ALL_ADDRESSES, scratch_dir=_SCRATCH_DIR)
    )
    if pod_version(pool) > 1 and tools.mcp_servers:
        settings = settings.model_copy(update={"namespace": pool.metadata.namespace or "default"})
    secrets = [
        {"name": name, "valueFrom": {"secretKeyRef": entry.to_dict()}}
        for entry, name in secret_variables(tools).items()
    ]
    container = pods.container(
        pool,
        "tools",
        tools,
        image,
        env=[pods.settings_variable(settings, "spec.tools.mcpServers"), *secrets],
        port=("grpc", GRPC_PORT),
    )
    container["ports"].append({"name": "mcp", "containerPort": MCP_PORT})
    container |= credentials.grpc_probes(pool)

    pod = pods.pod(pool, container, pulling, stop_seconds=settings.stop_seconds)
    pod["automountServiceAccountToken"] = False
    credentials.mount_credentials(pool, pod)
    if tools.runtime_class_name:
        pod["runtimeClassName"] = tools.runtime_class_name
    if tools.builtin:
        size = f"{math.ceil(_scratch_bytes(tools) / MIB)}Mi"
        pod["volumes"].append({"name": _SCRATCH_VOLUME, "emptyDir": {"sizeLimit": size}})
        container["volumeMounts"].append({"name": _SCRATCH_VOLUME, "mountPath": str(_SCRATCH_DIR)})
    return pod


def _scratch_bytes(tools: ToolsSpec) -> int:
    """A call is stopped only after it has passed its limit, and a volume past its own evicts the pod."""
    return 2 * tools.concurrency * sandbox_settings(tools).disk_bytes + 64 * MIB
