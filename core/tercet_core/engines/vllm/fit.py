"""Checks that a checkpoint can be divided as a layout asks, and that its weights fit the devices.

vLLM finds either only after its pods have been scheduled, and a bad pair only at the first handoff.
"""

import math

from tercet_core.engines.vllm.config import VllmConfig
from tercet_core.errors import FieldError, FieldPath
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.resources.capabilities import DeviceCapabilities
from tercet_core.resources.quantity import to_bytes

_GIB = 1 << 30
_OTHER_WEIGHTS = ("--cpu-offload-gb", "--offload-group-size", "--hf-overrides")
"""With these, the devices hold other weights than the checkpoint has."""


def splits_heads(checkpoint: Checkpoint, tensor: int) -> bool:
    """Each rank takes an equal run of heads. With more ranks than KV heads, each KV head is repeated."""
    fewer, more = sorted((checkpoint.kv_heads or 1, tensor))
    return (checkpoint.heads or tensor) % tensor == 0 and more % fewer == 0


def check_division(config: VllmConfig, checkpoint: Checkpoint) -> None:
    layout, path = config.layout, _sizes_path(config)
    if "--hf-overrides" in config.options:
        return
    if not splits_heads(checkpoint, layout.tensor):
        heads = f"{checkpoint.heads} heads" + (
            f" and {checkpoint.kv_heads} KV heads" if checkpoint.kv_heads else ""
        )
        best = max(
            n for n in range(1, layout.tensor) if layout.ranks % n == 0 and splits_heads(checkpoint, n)
        )
        raise FieldError(
            path,
            f"gives tensor size {layout.tensor}, which cannot split the model's {heads}",
            f"use parallelism: {{tensor: {best}, data: {layout.ranks // best}}}, or other devices",
        )
    if checkpoint.layers and layout.pipeline > checkpoint.layers:
        message = f"gives {layout.pipeline} pipeline stages, and the model has {checkpoint.layers} layers"
        raise FieldError(path, message, "use fewer")
    if config.options.get("--enable-expert-parallel") is True and checkpoint.dense:
        raise FieldError(path, "asks for expert parallelism, and the model has no experts", "remove it")


def check_pair_division(prefill: VllmConfig, decode: VllmConfig, checkpoint: Checkpoint) -> None:
    """NIXL cannot gather KV for fewer ranks from ranks that repeat a KV head."""
    sent, heads = prefill.layout.tensor, checkpoint.kv_heads
    if heads and sent > max(heads, decode.layout.tensor) and "Nixl" in decode.transfer["kv_connector"]:
        raise FieldError(
            _sizes_path(prefill),
            f"gives tensor size {sent}, above both the model's {heads} KV heads and decode's size, and NIXL "
            "cannot hand that over",
            f"use at most {max(heads, decode.layout.tensor)}, and parallelism.data for the other devices",
        )


def check_fit(config: VllmConfig, device: DeviceCapabilities, checkpoint: Checkpoint) -> None:
    """Refuses only what cannot fit even with no KV. A class that does not state its memory is not checked."""
    sizes, options, spec = [tier.size for tier in device.memory], config.options, config.group.spec
    if config.on_cpu or not (checkpoint.stored_bytes and sizes and all(sizes)):
        return
    if options.keys() & set(_OTHER_WEIGHTS) or options.get("--quantization") not in (None, "fp8"):
        return
    halved = "--quantization" in options and not checkpoint.quantization
    copies = config.layout.data if checkpoint.dense else 1  # Data-parallel engines divide the experts.
    weights = checkpoint.stored_bytes // (2 if halved else 1) * copies
    devices, memory = spec.devices * spec.nodes, sum(to_bytes(size) for size in sizes if size)
    if weights > devices * memory:
        fix = f"raise devices x nodes to {math.ceil(weights / memory)} or more, and leave room for KV"
        raise FieldError(
            (*config.group.path, "devices"),
            f"the weights take {weights / _GIB:,.0f} GiB, and {devices} x {spec.accelerator} "
            f"has {devices * memory / _GIB:,.0f} GiB",
            "lower parallelism.data, since each engine holds all the weights" if copies > 1 else fix,
        )


def _sizes_path(config: VllmConfig) -> FieldPath:
    spec = config.group.spec
    return (
        *config.group.path,
        "parallelism" if spec.parallelism else "nodes" if spec.nodes > 1 else "devices",
    )
