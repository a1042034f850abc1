"""Fills in what a pool's spec leaves unset: its image, its models' commits and its requests.

The values come from the pool's status. So its pods depend only on its spec and status, and not on the
operator's own image or on where a branch points today.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

from tercet_core.engines.driver import EngineDriver
from tercet_core.engines.group import with_group_specs
from tercet_core.engines.registry import drivers_for, with_checked_tasks
from tercet_core.models.sizing import MIB, ModelSize
from tercet_core.models.working_memory import BufferSizes
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pod import ResourceRequirements
from tercet_core.resources.pool import AdapterSpec, InferencePool, ModelSource, WorkerSpec
from tercet_core.resources.role import RoleSpec
from tercet_core.resources.status import ModelStatus
from tercet_core.resources.tools import ToolsSpec
from tercet_core.roles import extra_tenant_processes, sandbox_settings
from tercet_core.settings.process import Task
from tercet_operator.kube.names import Role
from tercet_operator.render.pod_version import classes_for, pod_features
from tercet_operator.render.requests import host_needs

_GATEWAY_BYTES = 256 * MIB
"""The same for any models, so that changing one restarts no gateway."""
_TOOL_WORKER_BYTES = 256 * MIB
_MCP_COMMAND_BYTES = 128 * MIB
_TENANT_PROCESS_BYTES = 64 * MIB
"""What each additional tenant's process of an MCP command takes."""
_REQUEST_STEP = 64 * MIB

_Spec = TypeVar("_Spec", bound=RoleSpec)
_Source = TypeVar("_Source", bound=ModelSource)


def apply_defaults(pool: InferencePool, accelerators: Accelerators) -> InferencePool:
    pool = with_checked_tasks(pool, recorded_tasks(pool))
    update: dict[str, object] = {
        "image": pool.spec.image or pool.status.image,
        "models": [
            pinned(pool, model).model_copy(update={"adapters": [pinned(pool, it) for it in model.adapters]})
            for model in pool.spec.models
        ],
        "gateway": _with_memory("gateway", pool.spec.gateway, _GATEWAY_BYTES),
    }
    drivers = drivers_for(pool, classes_for(pool, accelerators))
    groups = {driver.group.name: _with_host_needs(driver) for driver in drivers}
    if tools := pool.spec.tools:
        processes = extra_tenant_processes(tools) if pod_features(pool).isolates_tenants else 0
        needed = tool_memory(tools, tools.concurrency) + processes * _TENANT_PROCESS_BYTES
        update["tools"] = _with_memory("tools", tools, needed)
    return with_group_specs(pool.model_copy(update={"spec": pool.spec.model_copy(update=update)}), groups)


def tool_memory(tools: ToolsSpec, calls: int) -> int:
    """A tool worker's memory with that many `python` calls at their limit. MCP's share is a guess."""
    commands = sum(server.command is not None for server in tools.mcp_servers)
    sandbox = sandbox_settings(tools).memory_bytes if tools.builtin else 0
    return _TOOL_WORKER_BYTES + commands * _MCP_COMMAND_BYTES + calls * sandbox


def model_sizes(pool: InferencePool) -> list[ModelSize | None]:
    return [recorded_size(record_for(model, pool.status.models)) for model in pool.spec.models]


def recorded_tasks(pool: InferencePool) -> list[Task | None]:
    records = (record_for(model, pool.status.models) for model in pool.spec.models)
    return ["embed" if record and record.task == "embed" else None for record in records]


def model_records(pool: InferencePool) -> list[ModelStatus]:
    return [record for it in pool.spec.models if (record := record_for(it, pool.status.models))]


def record_for(model: ModelSource, records: Sequence[ModelStatus]) -> ModelStatus | None:
    """Matches by source and revision, so a model keeps its record when renamed or pinned to its commit."""
    is_adapter = isinstance(model, AdapterSpec)
    same = [it for it in records if it.source == model.source and bool(it.adapter_rank) == is_adapter]
    asked = [record for record in same if (record.requested_revision or "main") == (model.revision or "main")]
    found = [record for record in same if model.revision and record.revision == model.revision]
    return next(iter(asked + found), None)


def pinned(pool: InferencePool, model: _Source) -> _Source:
    """The model with its recorded commit as its revision."""
    record = record_for(model, pool.status.models)
    return model.model_copy(update={"revision": record.revision}) if record and record.revision else model


def image_to_record(pool: InferencePool, default: str, *, ready: bool) -> str | None:
    """`spec.image` is recorded only once it serves, so that removing a bad one restores the last image."""
    if pool.spec.image:
        return pool.spec.image if ready else pool.status.image
    return pool.status.image or default


def recorded_size(record: ModelStatus | None) -> ModelSize | None:
    if record and record.weight_bytes and record.kv_bytes_per_token and record.max_context:
        step, vocabulary = record.step_mebibytes, record.vocabulary_size
        buffers = BufferSizes(step, vocabulary) if step and vocabulary else None
        return ModelSize(record.weight_bytes, record.kv_bytes_per_token, record.max_context, buffers)
    return None


def _with_host_needs(driver: EngineDriver) -> WorkerSpec:
    role, spec, needs = driver.group.role, driver.group.spec, host_needs(driver)
    if least := driver.host_memory(model_sizes(driver.pool)):
        spec = _with_memory(role, spec, least + needs.memory_bytes)
    return _with_request(role, spec, "cpu", str(needs.cpus)) if needs.cpus else spec


def _with_memory(role: Role, spec: _Spec, needed: int) -> _Spec:
    return _with_request(
        role, spec, "memory", f"{math.ceil(needed / _REQUEST_STEP) * _REQUEST_STEP // MIB}Mi"
    )


def _with_request(role: Role, spec: _Spec, resource: str, amount: str) -> _Spec:
    """Adds a request unless the user set a request or a limit. Ours could exceed their limit."""
    given = spec.resources or ResourceRequirements()
    if resource in given.requests | given.limits or _template_limits(role, spec, resource):
        return spec
    resources = given.model_copy(update={"requests": given.requests | {resource: amount}})
    return spec.model_copy(update={"resources": resources})


def _template_limits(role: Role, spec: RoleSpec, resource: str) -> bool:
    """The template may have any form: its errors are reported when it is merged."""
    match spec.pod_template:
        case {"spec": {"resources": {"limits": dict(amounts)}}} if resource in amounts:
            return True
        case {"spec": {"resources": {"requests": dict(amounts)}}} if resource in amounts:
            return True
    match spec.container_patch(role):
        case {"resources": {"limits": dict(amounts)}}:
            return resource in amounts
    return False
