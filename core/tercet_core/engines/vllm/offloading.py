"""Implements `kvCache.warm` with vLLM's KV offloading.

vLLM's own `--kv-offloading-size` would replace the NIXL connector, so both connectors go in a MultiConnector.
"""

import math
from typing import Any

from tercet_core.engines.group import WorkerGroup
from tercet_core.engines.vllm.config import EXTRA, VllmConfig
from tercet_core.errors import FieldError
from tercet_core.models.sizing import ModelSize
from tercet_core.resources.quantity import to_bytes

_OFFLOADING_VENDORS = ("nvidia.com", "amd.com", "gpu.intel.com")
"""On any other platform, vLLM's offloading raises an error when the server starts."""
_OFFLOADING_CONNECTORS = ("MultiConnector", "OffloadingConnector")
_GPU_BLOCK_TOKENS = 64
"""The default of vLLM 0.35. In 0.32 it was 16."""
_UNKNOWN_TOKEN_BYTES = 320 * 1024
"""The KV bytes per token of Llama 3.1 70B, which few models exceed."""


def warm_bytes(group: WorkerGroup) -> int:
    """One server's warm tier. It is allocated at start, in /dev/shm on NVIDIA's and Intel's GPUs."""
    warm = group.spec.kv_cache.warm
    return to_bytes(warm.size) if warm and group.enabled else 0


def check_warm(config: VllmConfig, size: ModelSize | None, other_bytes: int) -> None:
    """`other_bytes` is the memory that the server needs beside the tier."""
    group = config.group
    path = (*group.path, "kvCache", "warm")
    if not (total := warm_bytes(group)):
        return
    if config.vendor not in _OFFLOADING_VENDORS:
        raise FieldError(
            path,
            f"vLLM offloads KV only from NVIDIA, AMD and Intel GPUs, not on {group.spec.accelerator}",
            "remove it, and raise kvCache.hot.size instead",
        )
    if (connector := config.transfer["kv_connector"]) in _OFFLOADING_CONNECTORS:
        raise FieldError(path, f"cannot be added to vllm.transfer's {connector}", "remove one of them")
    if config.layout.engine_ranks > config.layout.pod_ranks:
        fix = "remove it, or raise parallelism.data until each engine fits one pod"
        raise FieldError(path, "is memory that an engine's ranks share, so they must be in one pod", fix)
    block = config.options.get("--block-size", _GPU_BLOCK_TOKENS)
    if size and total < (least := block * _token_bytes(config, size) * config.layout.pod_engines):
        fix = f"set it to {math.ceil(least / 1024)}Ki or more"
        raise FieldError((*path, "size"), "holds no KV block", fix)
    group.require_room_for_warm_tier(total + other_bytes)


def warm_tokens(config: VllmConfig, size: ModelSize | None) -> int:
    """An estimate of how many tokens the tier holds. vLLM does not report it."""
    total = warm_bytes(config.group) * config.layout.nodes
    return total // (_token_bytes(config, size) if size else _UNKNOWN_TOKEN_BYTES)


def with_offloading(transfer: dict[str, Any], config: VllmConfig) -> dict[str, Any]:
    """Adds the warm tier, if there is one, to a `--kv-transfer-config`, which may be empty.

    The handoff's connector comes first, because the first connector that has any tokens supplies them all.
    """
    if not (total := warm_bytes(config.group)):
        return transfer
    offloading = {  # Each data-parallel engine has a tier of its own, which its ranks share.
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        EXTRA: {"cpu_bytes_to_use": total // config.layout.pod_engines, "offload_prompt_only": False},
    }
    if not transfer:
        return offloading
    # vLLM's scheduler reads these from the outer connector, and guards loads only in a role that consumes KV.
    outer = {key: value for key, value in transfer.items() if key != "kv_connector_module_path"}
    extra = {"connectors": [transfer, offloading]}
    return outer | {"kv_connector": "MultiConnector", "kv_role": "kv_both", EXTRA: extra}


def _token_bytes(config: VllmConfig, size: ModelSize) -> int:
    options = config.options
    if str(options.get("--kv-cache-dtype")).startswith("fp8"):
        return max(size.kv_bytes_per_token // 2, 1)
    return max(size.kv_bytes_per_token * (2 if options.get("--dtype") in ("float", "float32") else 1), 1)
