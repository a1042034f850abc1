"""Merges a group's fields, the pool's `vllm` section and the group's own into one checked configuration."""

import json
from collections.abc import Iterator
from typing import Any

from tercet_core.engines.group import WorkerGroup
from tercet_core.engines.vllm.arguments import check_arguments, merged, read_arguments
from tercet_core.engines.vllm.layout import Layout, check_layout, size_arguments
from tercet_core.engines.vllm.rules import block_size
from tercet_core.errors import FieldError, FieldPath, format_path
from tercet_core.resources.accelerator import NVIDIA, AcceleratorClass
from tercet_core.resources.pool import PoolSpec, WorkerSpec

EXTRA = "kv_connector_extra_config"
FP8_ARGUMENT = "--quantization=fp8"
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_RESERVED_KEYS = {"kv_role": "it follows from the role", "engine_id": "each server needs its own"}


class VllmConfig:
    """What the manifest asks of one group's vLLM servers, wherever they run."""

    def __init__(
        self, pool: PoolSpec, group: WorkerGroup, accelerator: AcceleratorClass, image: str | None
    ) -> None:
        """Raises a FieldError for an argument or a transfer setting that cannot work."""
        if "args" in group.spec.container_patch(group.role):
            fix = f"use {format_path(group.path)}.vllm.args"
            raise FieldError((*group.path, "podTemplate"), "`args` would replace vLLM's arguments", fix)
        self.group, self.image, self.scheduling = group, image, accelerator.spec.scheduling
        self.vendor = self.scheduling.vendor or "CPU"
        """The domain of the devices' maker, such as `nvidia.com`, or `CPU`."""
        self.on_cpu = self.vendor == "CPU"
        own: list[str] = []
        self.transfer: dict[str, Any] = {
            "kv_connector": "NixlConnector",
            "kv_role": _KV_ROLES[group.role],
            "kv_load_failure_policy": "fail",  # `recompute` hides failures, which gateways count and retry.
        }
        """The value of `--kv-transfer-config`."""
        for path, section in ((("spec", "vllm"), pool.vllm), ((*group.path, "vllm"), group.spec.vllm)):
            if section:
                check_arguments((*path, "args"), section.args)
                _check_transfer((*path, "transfer"), section.transfer or {})
                own += section.args
                self.transfer = merged(self.transfer, section.transfer or {})
        self.args = [*_manifest_arguments(pool, group.spec), *own]
        """Arguments for the manifest's formats and parallelism, followed by the user's own."""
        self.options = read_arguments(self.args)
        self.layout = Layout.of(group.spec, self.options)
        asked = pool.prefill.replicas != 0 or any(it and it.transfer for it in (pool.vllm, group.spec.vllm))
        # The CUDA image has `nixl`, so decode keeps it, and turning prefill off or on restarts nothing.
        self.has_connector = asked or (
            self.vendor == NVIDIA and self.layout.engine_ranks == self.layout.tensor
        )
        if group.enabled:  # Another vendor's device may run several ranks.
            check_layout(group, self.layout, read_arguments(own), one_rank_each=self.vendor == NVIDIA)


def _manifest_arguments(pool: PoolSpec, spec: WorkerSpec) -> Iterator[str]:
    weights = pool.models[0].weights
    yield from size_arguments(spec)
    # KV follows the model's dtype. Not every attention back end accepts that dtype as --kv-cache-dtype.
    if dtype := _DTYPES.get(spec.kv_cache.format) or _DTYPES.get(weights):
        yield f"--dtype={dtype}"
    if weights == "fp8":
        yield FP8_ARGUMENT
    if tokens := block_size(pool, spec):
        yield f"--block-size={tokens}"


def _check_transfer(path: FieldPath, transfer: dict[str, Any]) -> None:
    for key, value in transfer.items():
        if key in _RESERVED_KEYS:
            raise FieldError((*path, key), f"cannot be given, since {_RESERVED_KEYS[key]}", "remove it")
        if not key.islower():
            raise FieldError(path, f"vLLM has no key {key[:80]!r}", "write it like kv_buffer_device")
        if key == EXTRA and not isinstance(value, dict | None):
            raise FieldError((*path, key), "must be a section of `key: value` lines")
    try:
        json.dumps(transfer, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError):
        raise FieldError(path, "has a value that JSON cannot hold", "put it in quotes") from None
