"""What a manifest asks of one role's vLLM servers, wherever they run. Pure."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tercet_core.engines.vllm.arguments import PARALLEL_SIZES, check_arguments, merged, read_arguments
from tercet_core.engines.vllm.rules import block_size
from tercet_core.errors import ManifestError
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.vllm import VllmOptions
from tercet_core.settings.process import WorkerRole

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_OWN_TRANSFER_KEYS = {"kv_role": "it follows from the role", "engine_id": "each server needs its own"}
EXTRA = "kv_connector_extra_config"


@dataclass(frozen=True)
class VllmConfig:
    image: str | None
    accelerator: AcceleratorClass
    args: tuple[str, ...]
    """What the manifest's fields say of formats and parallelism, and then its own arguments."""
    transfer: dict[str, Any]

    @property
    def options(self) -> dict[str, Any]:
        return read_arguments(self.args)

    @property
    def on_cpu(self) -> bool:
        return self.accelerator.spec.scheduling.resource_name is None


def vllm_config(pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass) -> VllmConfig:
    spec, weights = pool.spec.workers(role), pool.spec.models[0].weights
    if "args" in spec.container_patch(role):
        raise ManifestError(
            f"spec.{role}.podTemplate: `args` would replace vLLM's arguments; use spec.{role}.vllm.args"
        )
    args = [f"--tensor-parallel-size={spec.devices}"]
    # KV is held in the model's format. Not every attention back end takes that by name as --kv-cache-dtype.
    if dtype := _DTYPES.get(spec.kv_cache.format) or _DTYPES.get(weights):
        args.append(f"--dtype={dtype}")
    if weights == "fp8":
        args.append("--quantization=fp8")
    if tokens := block_size(pool.spec, spec):
        args.append(f"--block-size={tokens}")
    transfer: dict[str, Any] = {
        "kv_connector": "NixlConnector",
        "kv_role": _KV_ROLES[role],
        "kv_load_failure_policy": "fail",  # The gateway asks again, and counts. `recompute` would hide it.
    }
    for field, options in _layers(pool, role):
        check_arguments(f"{field}.args", options.args)
        _check_transfer(f"{field}.transfer", options.transfer or {})
        args += options.args
        transfer = merged(transfer, options.transfer or {})
    # Another vendor's device may hold several ranks.
    if accelerator.spec.scheduling.resource_name == "nvidia.com/gpu" and spec.replicas != 0:
        _check_ranks(role, read_arguments(args), spec.devices)
    return VllmConfig(_image(pool, role, accelerator), accelerator, tuple(args), transfer)


def _layers(pool: InferencePool, role: WorkerRole) -> Iterator[tuple[str, VllmOptions]]:
    if pool.spec.vllm:
        yield "spec.vllm", pool.spec.vllm
    if own := pool.spec.workers(role).vllm:
        yield f"spec.{role}.vllm", own


def _check_ranks(role: WorkerRole, options: dict[str, Any], devices: int) -> None:
    sizes = {name: options[name] for name in PARALLEL_SIZES if name in options}
    if (ranks := math.prod(sizes.values())) > devices:
        given = " with ".join(f"{name}={size}" for name, size in sizes.items())
        raise ManifestError(
            f"spec.{role}.devices: is {devices}, but {given} takes {ranks} GPUs; "
            "give smaller sizes in vllm.args, where --tensor-parallel-size is devices unless it is given"
        )


def _check_transfer(field: str, transfer: dict[str, Any]) -> None:
    for key, value in transfer.items():
        if key in _OWN_TRANSFER_KEYS:
            raise ManifestError(f"{field}.{key}: cannot be given, since {_OWN_TRANSFER_KEYS[key]}; remove it")
        if not key.islower():
            raise ManifestError(f"{field}: vLLM has no key {key[:80]!r}; write it like kv_buffer_device")
        if key == EXTRA and not isinstance(value, dict | None):
            raise ManifestError(f"{field}.{key}: must be a section of `key: value` lines")
    try:
        json.dumps(transfer, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError):
        raise ManifestError(f"{field}: has a value that JSON cannot hold; put it in quotes") from None


def _image(pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass) -> str | None:
    """Never the pool's `image`, which is Tercet's."""
    spec = pool.spec.workers(role)
    if isinstance(image := spec.container_patch(role).get("image"), str):
        return image
    scheduling = accelerator.spec.scheduling
    mixed = pool.spec.prefill.replicas != 0 and pool.spec.prefill.accelerator != pool.spec.decode.accelerator
    # Where the roles' hardware differs, the shared image was not built by this one's vendor.
    shared = (
        pool.spec.vllm.image if pool.spec.vllm and not (mixed and scheduling.needs_vendor_image) else None
    )
    return spec.image or shared or scheduling.images.vllm
