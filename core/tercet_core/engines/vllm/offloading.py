"""`kvCache.warm` as vLLM's KV offloading. Pure.

vLLM's own `--kv-offloading-size` would replace NIXL's connector, so both go in a MultiConnector.
"""

import math
from typing import Any

from tercet_core.engines.vllm.config import EXTRA, VllmConfig
from tercet_core.errors import ManifestError
from tercet_core.models.sizing import MIB, ModelSize
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.quantity import to_bytes
from tercet_core.settings.process import WorkerRole

_OFFLOADING_VENDORS = ("nvidia.com", "amd.com", "gpu.intel.com")
"""On any other platform, vLLM's offloading raises an error when the server starts."""
_OWN_CONNECTORS = ("MultiConnector", "OffloadingConnector")
_GPU_BLOCK_TOKENS = 16
_UNKNOWN_TOKEN_BYTES = 320 * 1024
"""Llama 3.1 70B's, which few models exceed."""


def warm_bytes(pool: InferencePool, role: WorkerRole) -> int:
    """For one server. They are taken when it starts, in /dev/shm on NVIDIA's and Intel's GPUs."""
    spec = pool.spec.workers(role)
    return to_bytes(spec.kv_cache.warm.size) if spec.kv_cache.warm and spec.replicas != 0 else 0


def check_warm(
    pool: InferencePool, role: WorkerRole, wanted: VllmConfig, size: ModelSize | None, other_bytes: int
) -> None:
    """`other_bytes` is the memory that the server needs beside the tier."""
    spec, field = pool.spec.workers(role), f"spec.{role}.kvCache.warm"
    if not (total := warm_bytes(pool, role)):
        return
    if not _offloads(wanted):
        raise ManifestError(
            f"{field}: vLLM offloads KV only from NVIDIA, AMD and Intel GPUs, not on {spec.accelerator}; "
            "remove it, and raise kvCache.hot.size instead"
        )
    if (connector := wanted.transfer["kv_connector"]) in _OWN_CONNECTORS:
        raise ManifestError(f"{field}: cannot be added to vllm.transfer's {connector}; remove one of them")
    block = wanted.options.get("--block-size", _GPU_BLOCK_TOKENS)
    if size and total < (least := block * _token_bytes(wanted, size) * _engines(wanted)):
        raise ManifestError(f"{field}.size: holds no KV block; set it to {math.ceil(least / 1024)}Ki or more")
    limit = str(spec.resources.limits.get("memory", "")) if spec.resources else ""
    if limit and not limit.endswith("m") and to_bytes(limit) < total + other_bytes:
        raise ManifestError(
            f"spec.{role}.resources.limits.memory: leaves no room for kvCache.warm.size; "
            f"set it to {math.ceil((total + other_bytes) / MIB)}Mi or more"
        )


def warm_tokens(total: int, wanted: VllmConfig, size: ModelSize | None) -> int:
    """About how many `total` bytes hold. vLLM does not report it."""
    return total // (_token_bytes(wanted, size) if size else _UNKNOWN_TOKEN_BYTES)


def with_offloading(transfer: dict[str, Any], total: int, wanted: VllmConfig) -> dict[str, Any]:
    """The first connector that has tokens supplies them all, so the handoff's must be asked first."""
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        EXTRA: {"cpu_bytes_to_use": total // _engines(wanted), "offload_prompt_only": False},
    }
    # The scheduler reads these from the outer connector. It guards loads only in a role that consumes KV.
    outer = {key: value for key, value in transfer.items() if key != "kv_connector_module_path"}
    return outer | {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        EXTRA: {"connectors": [transfer, offloading]},
    }


def _offloads(wanted: VllmConfig) -> bool:
    return (wanted.accelerator.spec.scheduling.resource_name or "").partition("/")[0] in _OFFLOADING_VENDORS


def _engines(wanted: VllmConfig) -> int:
    """Each data-parallel engine has a tier of its own. An engine's ranks share one."""
    return int(wanted.options.get("--data-parallel-size", 1))


def _token_bytes(wanted: VllmConfig, size: ModelSize) -> int:
    options = wanted.options
    if str(options.get("--kv-cache-dtype")).startswith("fp8"):
        return max(size.kv_bytes_per_token // 2, 1)
    return max(size.kv_bytes_per_token * (2 if options.get("--dtype") in ("float", "float32") else 1), 1)
