"""Fill in what a pool's spec leaves open, from what its status records. Pure.

Pods are rendered from the result. So they depend on the spec and the status alone, and not on the operator's
own image or on where a branch points today.
"""

import math
from collections.abc import Mapping, Sequence

from tercet_core.engines.legacy import OWN_BACKENDS, accelerator_for, host_memory, worker_settings
from tercet_core.models.sizing import MIB, ModelSize, estimate_memory
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pod import ResourceRequirements
from tercet_core.resources.pool import InferencePool, ModelSpec
from tercet_core.resources.role import RoleSpec
from tercet_core.resources.status import ModelStatus
from tercet_core.resources.tools import ToolsSpec
from tercet_core.roles.tools import extra_tenant_processes, sandbox_settings
from tercet_core.settings.process import WORKER_ROLES, WorkerRole
from tercet_operator.kube.names import Role
from tercet_operator.render.pod_version import pod_version

_GATEWAY_BYTES = 256 * MIB
"""The same for any models, so that changing one restarts no gateway."""
_TOOL_WORKER_BYTES = 256 * MIB
_MCP_COMMAND_BYTES = 128 * MIB
_FURTHER_PROCESS_BYTES = 64 * MIB
"""What each further tenant's process of a command adds."""
_REQUEST_STEP = 64 * MIB


def apply_defaults(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> InferencePool:
    """The pool with its image, its models' commits and its memory requests written into the spec."""
    records = [record_for(model, pool.status.models) for model in pool.spec.models]
    update: dict[str, object] = {
        "image": pool.spec.image or pool.status.image,
        "models": [pinned(model, record) for model, record in zip(pool.spec.models, records, strict=True)],
        "gateway": _with_memory("gateway", pool.spec.gateway, _GATEWAY_BYTES),
    }
    for role in WORKER_ROLES:
        if needed := _memory(pool, role, accelerator_for(pool, role, accelerators)):
            update[role] = _with_memory(role, pool.spec.workers(role), needed)
    if tools := pool.spec.tools:
        tenants = extra_tenant_processes(tools) * _FURTHER_PROCESS_BYTES if pod_version(pool) > 1 else 0
        update["tools"] = _with_memory("tools", tools, tool_memory(tools, tools.concurrency) + tenants)
    return pool.model_copy(update={"spec": pool.spec.model_copy(update=update)})


def tool_memory(tools: ToolsSpec, calls: int) -> int:
    """With that many `python` calls at their limit. What an MCP command takes is a guess."""
    commands = sum(server.command is not None for server in tools.mcp_servers)
    sandbox = sandbox_settings(tools).memory_bytes if tools.builtin else 0
    return _TOOL_WORKER_BYTES + commands * _MCP_COMMAND_BYTES + calls * sandbox


def model_sizes(pool: InferencePool) -> list[ModelSize | None]:
    return [_size(record_for(model, pool.status.models)) for model in pool.spec.models]


def _memory(pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass) -> int | None:
    if pool.spec.engine == "vllm":
        return host_memory(pool, role, accelerator, model_sizes(pool)[0])
    settings = worker_settings(pool, role, accelerator, host="")
    return estimate_memory(settings, model_sizes(pool)) if settings.backend in OWN_BACKENDS else None


def record_for(model: ModelSpec, records: Sequence[ModelStatus]) -> ModelStatus | None:
    """Not by name: a renamed model keeps its commit. So does one that is pinned to the commit it has."""
    same = [record for record in records if record.source == model.source]
    asked = [record for record in same if (record.requested_revision or "main") == (model.revision or "main")]
    found = [record for record in same if model.revision and record.revision == model.revision]
    return next(iter(asked + found), None)


def pinned(model: ModelSpec, record: ModelStatus | None) -> ModelSpec:
    return model.model_copy(update={"revision": record.revision}) if record and record.revision else model


def image_to_record(pool: InferencePool, default: str, *, ready: bool) -> str | None:
    """`spec.image` is recorded only once it serves, so that taking a bad one out again goes back."""
    if pool.spec.image:
        return pool.spec.image if ready else pool.status.image
    return pool.status.image or default


def _size(record: ModelStatus | None) -> ModelSize | None:
    if record and record.weight_bytes and record.kv_bytes_per_token and record.max_context:
        return ModelSize(record.weight_bytes, record.kv_bytes_per_token, record.max_context)
    return None


def _with_memory(role: Role, spec: RoleSpec, needed: int) -> RoleSpec:
    """With a limit, Kubernetes requests that much. Our default could be more than the limit."""
    given = spec.resources or ResourceRequirements()
    if "memory" in given.requests | given.limits or _template_limits_memory(role, spec):
        return spec
    memory = f"{math.ceil(needed / _REQUEST_STEP) * _REQUEST_STEP // MIB}Mi"
    resources = given.model_copy(update={"requests": given.requests | {"memory": memory}})
    return spec.model_copy(update={"resources": resources})


def _template_limits_memory(role: Role, spec: RoleSpec) -> bool:
    """The template may have any form: its mistakes are reported when it is merged."""
    match spec.pod_template:
        case {"spec": {"resources": {"limits": {"memory": _}} | {"requests": {"memory": _}}}}:
            return True
    match spec.container_patch(role):
        case {"resources": {"limits": {"memory": _}}}:
            return True
    return False
