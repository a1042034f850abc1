"""Renders the tool workers. Their pods run a model's code, so they get no token and no model files."""

from pathlib import Path

from tercet_core.errors import FieldError
from tercet_core.models.sizing import MIB
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.tools import ToolsSpec
from tercet_core.roles import sandbox_settings, secret_variables, tool_settings
from tercet_core.settings.process import GRPC_PORT, MCP_PORT
from tercet_operator.kube.kinds import Object
from tercet_operator.render import credentials, disks, pods
from tercet_operator.render.budgets import budget
from tercet_operator.render.defaults import tool_memory
from tercet_operator.render.network import network_policies, tools_ingress
from tercet_operator.render.pod_version import pod_features
from tercet_operator.render.workers import grpc_pod
from tercet_operator.render.workloads import Workload, deployment, mebibytes, pod_template, service

_SCRATCH_VOLUME = "scratch"
_SCRATCH_DIR = Path("/var/run/tercet/scratch")


def tool_objects(workload: Workload, tools: ToolsSpec, accelerator: AcceleratorClass) -> list[Object]:
    _check(tools, accelerator)
    pod = _pod(workload, tools)
    pods.place(pod, accelerator.spec.scheduling)
    template = pod_template(workload, pod)
    if tools.builtin and _SCRATCH_VOLUME in disks.volumes_on_node(template["spec"]):
        disks.request_disk(template["spec"], workload, _scratch_bytes(tools), "calls")
    return [
        service(workload, "grpc", GRPC_PORT, target="grpc", clusterIP="None"),
        *network_policies(workload, tools_ingress(workload.pool)),
        deployment(workload, template, surge=True),
        budget(workload),
    ]


def _check(tools: ToolsSpec, accelerator: AcceleratorClass) -> None:
    if device := accelerator.spec.scheduling.device_name:
        raise FieldError(
            ("spec", "tools", "accelerator"),
            f"tools run on CPUs, and {tools.accelerator} is a class of {device}",
            "use one such as cpu or intel-xeon-6",
        )
    limit, needed = tools.memory_limit, tool_memory(tools, calls=1)
    if tools.builtin and limit is not None and limit < needed:
        raise FieldError(
            ("spec", "tools", "resources", "limits", "memory"),
            "one call could take the whole pod down",
            f"set it to {mebibytes(needed)} or more, or lower sandbox.memory",
        )


def _pod(workload: Workload, tools: ToolsSpec) -> Object:
    pool = workload.pool
    settings = tool_settings(pool, host=pods.ALL_ADDRESSES, scratch_dir=_SCRATCH_DIR)
    settings = credentials.with_credentials(pool, settings)
    if pod_features(pool).isolates_tenants and tools.mcp_servers:
        settings = settings.model_copy(update={"namespace": pool.metadata.namespace or "default"})
    secrets = [
        {"name": name, "valueFrom": {"secretKeyRef": entry.to_dict()}}
        for entry, name in secret_variables(tools).items()
    ]
    env = [pods.settings_variable(settings, ("spec", "tools", "mcpServers")), *secrets]
    main = pods.container(workload, workload.image, args=["run", "tools"], env=env, port=("grpc", GRPC_PORT))
    main["ports"].append({"name": "mcp", "containerPort": MCP_PORT})

    pod = grpc_pod(workload, main, settings.stop_seconds)
    pod["automountServiceAccountToken"] = False
    if tools.runtime_class_name:
        pod["runtimeClassName"] = tools.runtime_class_name
    if tools.builtin:
        source = {"emptyDir": {"sizeLimit": mebibytes(_scratch_bytes(tools))}}
        pods.mount(pod, _SCRATCH_VOLUME, _SCRATCH_DIR, source, read_only=False)
    return pod


def _scratch_bytes(tools: ToolsSpec) -> int:
    """Twice the calls' limits: a call overshoots before it is stopped, and a full volume evicts the pod."""
    return 2 * tools.concurrency * sandbox_settings(tools).disk_bytes + 64 * MIB
