"""Builds the arguments of `vllm serve`."""

import json
import math
from collections.abc import Iterator
from typing import Any

from tercet_core.engines.driver import STARTUP_SECONDS, WorkerPlacement
from tercet_core.engines.vllm.adapters import adapter_arguments
from tercet_core.engines.vllm.config import FP8_ARGUMENT, VllmConfig
from tercet_core.engines.vllm.environment import Ports
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.engines.vllm.images import IMAGE_ARGS
from tercet_core.engines.vllm.offloading import with_offloading
from tercet_core.engines.vllm.rules import version_of
from tercet_core.resources.pool import PoolSpec
from tercet_core.resources.quantity import to_seconds

PLUGIN_PACKAGE = "tercet_vllm"
_DRAINS_SINCE = (0, 18)
_FP8_PER_TENSOR_SINCE = (0, 32)


def drains(config: VllmConfig) -> bool:
    return (version_of(config.image) or _DRAINS_SINCE) >= _DRAINS_SINCE


def serve_arguments(
    pool: PoolSpec,
    config: VllmConfig,
    placement: WorkerPlacement,
    identity: VllmIdentity,
    kv_bytes: int | None,
) -> tuple[str, ...]:
    """The arguments that only Tercet sets. `kv_bytes` is the size of a pod's KV cache, if it has one."""
    (model,), facts = pool.models, placement.model_facts
    source = str(facts.folders[0]) if facts.folders else model.source
    transfer = {} if pool.embeds else _transfer(config, placement)
    options = {
        "host": placement.host,
        "port": placement.port,
        "revision": None if facts.folders else model.revision,
        "tokenizer": facts.tokenizer_dir,
        "max-model-len": model.max_context,
        "kv-cache-memory-bytes": kv_bytes and max(kv_bytes // config.group.spec.devices, 1),
        "runner": {"generate": "generate", "embed": "pooling", None: None}[model.task],
        "kv-transfer-config": json.dumps(transfer, sort_keys=True, separators=(",", ":"))
        if transfer
        else None,
        "shutdown-timeout": math.ceil(to_seconds(pool.drain_timeout)) if drains(config) else None,
        "generation-config": "vllm",  # The gateway has already applied the model's sampling defaults.
        "scheduling-policy": "priority",  # Flex requests come with a lower priority.
        "structured-outputs-config": '{"backend":"guidance"}',  # The gateway writes llguidance grammars.
    }
    return (
        "serve",
        f"./{source}" if source.startswith("-") else source,
        *("--served-model-name", model.name, identity.to_name()),
        *(f"--{name}={value}" for name, value in options.items() if value is not None),
        "--enable-prompt-tokens-details",
        "--disable-uvicorn-access-log",
        *(IMAGE_ARGS if identity.images else ()),
        *adapter_arguments(model, facts.adapters, identity, config),
        *_replica_arguments(config, placement),
    )


def manifest_arguments(pool: PoolSpec, config: VllmConfig, placement: WorkerPlacement) -> list[str]:
    """`config.args`, with `weights: fp8` as the checkpoint needs it.

    vLLM refuses any `--quantization` but a quantised checkpoint's own, which it finds by itself.
    """
    args, checkpoint = list(config.args), placement.model_facts.checkpoint
    if pool.models[0].weights == "fp8" and checkpoint and not placement.older_pods:
        if checkpoint.quantization:
            args.remove(FP8_ARGUMENT)
        elif (version_of(config.image) or ()) >= _FP8_PER_TENSOR_SINCE:
            args[args.index(FP8_ARGUMENT)] = "--quantization=fp8_per_tensor"
    return args


def _transfer(config: VllmConfig, placement: WorkerPlacement) -> dict[str, Any]:
    """The value of `--kv-transfer-config`. A server with no peer needs none, and so no `nixl`."""
    if not (config.has_connector or placement.older_pods):
        return with_offloading({}, config)
    defaults = {"kv_buffer_device": "cpu"} if config.on_cpu else {}
    if config.on_cpu and placement.plugin_dir and config.transfer["kv_connector"] == "NixlConnector":
        defaults["kv_connector_module_path"] = f"{PLUGIN_PACKAGE}.cpu_nixl"
    return with_offloading(defaults | config.transfer, config)


def _replica_arguments(config: VllmConfig, placement: WorkerPlacement) -> Iterator[str]:
    """Those that join the pods of a replica. Each pod's launcher adds its rank and the leader's address."""
    if (layout := config.layout).nodes > 1:
        ports = Ports.of(placement, layout)
        yield f"--nnodes={layout.nodes}"
        yield "--distributed-executor-backend=mp"
        yield f"--master-port={ports.master}"
        if layout.data > 1:
            yield f"--data-parallel-rpc-port={ports.rpc}"
        # The ranks that have loaded wait for those that read their weights more slowly.
        yield f"--distributed-timeout-seconds={STARTUP_SECONDS}"
