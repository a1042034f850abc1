"""From a pool to what each of its processes is told.

The operator and the local runner both come through here, so a manifest means the same on a cluster and on
one machine. Only addresses and key files differ, and those are arguments.
"""

from collections.abc import Mapping
from pathlib import Path

from tercet_core.errors import ManifestError
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.duration import to_seconds
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.quantity import to_bytes
from tercet_core.resources.scaling import ScalableRole
from tercet_core.roles.tools import gateway_tools
from tercet_core.settings.process import (
    GRPC_PORT,
    HTTP_PORT,
    METRICS_PORT,
    WORKER_ROLES,
    GatewaySettings,
    ModelSettings,
    QueueSettings,
    ServiceWorkers,
    StaticWorkers,
    WorkerRole,
    WorkerSettings,
)

PYTORCH_BACKENDS = ("torch", "torch-cuda")
OWN_BACKENDS = ("fused", *PYTORCH_BACKENDS)
"""Of any other, neither the memory that it needs nor the models that it runs are known."""


def accelerator_for(
    pool: InferencePool, role: ScalableRole, accelerators: Mapping[str, AcceleratorClass]
) -> AcceleratorClass:
    name = pool.spec.scalable()[role].accelerator
    if name not in accelerators:
        raise ManifestError(
            f"spec.{role}.accelerator: there is no AcceleratorClass {name!r}; "
            f"define it, or use {', '.join(sorted(accelerators))}"
        )
    return accelerators[name]


def active_roles(
    pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]
) -> list[tuple[WorkerRole, AcceleratorClass]]:
    """The worker roles that may have pods, each with its class."""
    roles = [role for role in WORKER_ROLES if pool.spec.workers(role).replicas != 0]
    return [(role, accelerator_for(pool, role, accelerators)) for role in roles]


def worker_settings(
    pool: InferencePool,
    role: WorkerRole,
    accelerator: AcceleratorClass,
    *,
    host: str,
    port: int = GRPC_PORT,
    metrics_port: int = METRICS_PORT,
    cold_dir: Path | None = None,
    packed_dir: Path | None = None,
) -> WorkerSettings:
    """The folders are where the cold tier and waiting weights are, if the role has any."""
    _check_backend(pool, role, accelerator)
    spec = pool.spec.workers(role)
    hot_size, warm, cold = spec.kv_cache.hot.size, spec.kv_cache.warm, spec.kv_cache.cold
    return WorkerSettings(
        pool=pool.metadata.name,
        models=_models(pool, templates=False),
        host=host,
        port=port,
        metrics_port=metrics_port,
        drain_seconds=to_seconds(pool.spec.drain_timeout),
        role=role,
        backend=accelerator.spec.scheduling.backend,
        threads=spec.threads,
        hot_bytes=None if hot_size is None else to_bytes(hot_size),
        warm_bytes=to_bytes(warm.size) if warm else 0,
        cold_bytes=to_bytes(cold.size) if cold else 0,
        cold_dir=cold_dir if cold else None,
        weight_bytes=None if spec.weight_memory is None else to_bytes(spec.weight_memory),
        packed_dir=None if spec.weight_memory is None else packed_dir,
        kv_format=spec.kv_cache.format,
        wire_format=pool.spec.kv_transfer.format,
        profile=pool.spec.profile if role == "decode" else "throughput",
    )


def _check_backend(pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass) -> None:
    """Refuses what the role's hardware would ignore or fail on. A vendor's back end speaks for itself."""
    spec, scheduling = pool.spec.workers(role), accelerator.spec.scheduling
    if spec.replicas == 0:
        return
    runs_on = f"{role} runs on {accelerator.metadata.name}"
    backend = f"{runs_on}, whose back end {scheduling.backend}"
    if spec.devices > 1 and scheduling.backend == "torch-cuda":
        raise ManifestError(
            f"spec.{role}.devices: {backend} uses one GPU; remove it and add replicas, or set engine: vllm"
        )
    if spec.devices > 1 and not scheduling.resource_name:
        raise ManifestError(
            f"spec.{role}.devices: {runs_on}, which has no resourceName to count; "
            "remove it, and use threads or replicas"
        )
    if scheduling.backend == "fused" and spec.kv_cache.format not in ("auto", "bf16"):
        raise ManifestError(
            f"spec.{role}.kvCache.format: {backend} holds only bf16; use auto, or the accelerator cpu-torch"
        )
    if scheduling.backend not in PYTORCH_BACKENDS:
        return
    if spec.weight_memory is not None:
        raise ManifestError(
            f"spec.{role}.weightMemory: {backend} keeps every model's weights in memory; "
            "remove it, or use the accelerator cpu"
        )
    for index, model in enumerate(pool.spec.models):
        if model.weights == "int8":
            raise ManifestError(
                f"spec.models[{index}].weights: {backend} lacks int8; use auto, or the accelerator cpu"
            )


def gateway_settings(
    pool: InferencePool,
    *,
    host: str,
    workers: StaticWorkers | ServiceWorkers,
    keys_dir: Path | None,
    port: int = HTTP_PORT,
    metrics_port: int = METRICS_PORT,
) -> GatewaySettings:
    """`keys_dir` is where the keys are if the pool asks for any; None waives them."""
    auth, autoscale = pool.spec.gateway.auth, pool.spec.decode.autoscale
    prefill, queue, tenants = pool.spec.prefill, pool.spec.gateway.queue, pool.spec.gateway.tenants
    return GatewaySettings(
        pool=pool.metadata.name,
        models=_models(pool, templates=True),
        host=host,
        port=port,
        metrics_port=metrics_port,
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
        expects_prefill=(prefill.autoscale.min if prefill.autoscale else prefill.replicas) != 0,
        wakes=autoscale is not None and autoscale.min == 0,
        tools=gateway_tools(pool.spec.tools),
    )


def _models(pool: InferencePool, *, templates: bool) -> tuple[ModelSettings, ...]:
    """Workers get no templates, so that editing one restarts no worker."""
    return tuple(
        ModelSettings(
            name=model.name,
            source=model.source,
            revision=model.revision,
            weights=model.weights,
            max_context=model.max_context,
            chat_template=model.chat_template if templates else None,
        )
        for model in pool.spec.models
    )
