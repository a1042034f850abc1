"""From a pool and a role to `vllm serve`'s arguments and environment. Pure.

Pods and `tercet up` both come through here. Only addresses and the model's place differ.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tercet_core.engines.vllm.config import VllmConfig, vllm_config
from tercet_core.engines.vllm.handoff import pairing
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.engines.vllm.offloading import check_warm, warm_bytes, warm_tokens, with_offloading
from tercet_core.engines.vllm.rules import version_of
from tercet_core.models.sizing import DEFAULT_CONTEXTS, MIB, ModelSize
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.duration import to_seconds
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.quantity import to_bytes
from tercet_core.roles.gateway import accelerator_for
from tercet_core.settings.process import HTTP_PORT, WorkerRole

KEY_VARIABLE = "VLLM_API_KEY"
PROGRAM = "vllm"
SIDE_CHANNEL_PORT = 5600
ADDRESS_VARIABLES = ("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST")
"""Each holds the address at which the server's peers reach it."""
_RUNTIME_BYTES = 2048 * MIB
_LEAST_KV_BYTES = 256 * MIB
_UNKNOWN_KV_BYTES = 4096 * MIB
_DRAINS_SINCE = (0, 18)


@dataclass(frozen=True)
class VllmCommand:
    args: tuple[str, ...]
    """They follow `vllm`, and are for no shell."""
    env: Mapping[str, str]
    drains: bool
    """Whether the server finishes its requests after SIGTERM."""


def vllm_command(
    pool: InferencePool,
    role: WorkerRole,
    accelerators: Mapping[str, AcceleratorClass],
    *,
    host: str,
    port: int = HTTP_PORT,
    side_channel_port: int = SIDE_CHANNEL_PORT,
    folder: str | None = None,
    size: ModelSize | None = None,
) -> VllmCommand:
    """`folder` has the model's files, if they are already found. `size` is the model's, if it is known."""
    spec, (model,) = pool.spec.workers(role), pool.spec.models
    wanted = vllm_config(pool, role, accelerator_for(pool, role, accelerators))
    check_warm(pool, role, wanted, size, _RUNTIME_BYTES * spec.devices)
    warm = warm_bytes(pool, role)
    identity = VllmIdentity(
        name=model.name,
        source=model.source,
        revision=model.revision,
        pairing=pairing(pool, accelerators),
        any_version=pool.spec.vllm is not None and not pool.spec.vllm.check_pair,
        warm_tokens=warm_tokens(warm, wanted, size),
    )
    source = folder or model.source
    transfer = ({"kv_buffer_device": "cpu"} if wanted.on_cpu else {}) | wanted.transfer
    if warm:
        transfer = with_offloading(transfer, warm, wanted)
    drains = (version_of(wanted.image) or _DRAINS_SINCE) >= _DRAINS_SINCE
    options = {
        "host": host,
        "port": port,
        "revision": None if folder else model.revision,
        "max-model-len": model.max_context,
        "kv-cache-memory-bytes": _per_device(_kv_bytes(pool, role, wanted, size), spec.devices),
        "kv-transfer-config": json.dumps(transfer, sort_keys=True, separators=(",", ":")),
        "shutdown-timeout": math.ceil(to_seconds(pool.spec.drain_timeout)) if drains else None,
        "generation-config": "vllm",  # The gateway has settled each request's sampling already.
        "scheduling-policy": "priority",  # Flex requests come with a lower one.
        "structured-outputs-config": '{"backend":"guidance"}',  # The gateway's grammars are llguidance's.
    }
    args = (
        "serve",
        f"./{source}" if source.startswith("-") else source,
        *("--served-model-name", model.name, identity.to_name()),
        *(f"--{name}={value}" for name, value in options.items() if value is not None),
        "--enable-prompt-tokens-details",
        "--disable-uvicorn-access-log",
        *wanted.args,
    )
    env = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel_port),
    }
    if spec.threads:  # Left to bind its threads, every server on a machine would choose the same cores.
        env |= {"OMP_NUM_THREADS": str(spec.threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # Without compilation a CPU server skips its warm-up, yet would compile its sampler in the first request.
    if wanted.on_cpu and wanted.options.get("--enforce-eager") is True:
        env["TORCH_COMPILE_DISABLE"] = "1"
    return VllmCommand(args, env, drains)


def loopback_environment(*, on_cpu: bool = True) -> dict[str, str]:
    """Keeps a server, its ranks and its transfers on 127.0.0.1."""
    interfaces = dict.fromkeys(("UCX_NET_DEVICES", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    transports = {"UCX_TLS": "tcp,self"} if on_cpu else {}
    return dict.fromkeys(ADDRESS_VARIABLES, "127.0.0.1") | interfaces | transports


def host_memory(
    pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass, size: ModelSize | None
) -> int:
    """About what one server needs of the machine's own memory."""
    wanted = vllm_config(pool, role, accelerator)
    held = (size.weight_bytes if size else 0) + (_kv_bytes(pool, role, wanted, size) or 0)
    runtime = _RUNTIME_BYTES * pool.spec.workers(role).devices
    return runtime + (held if wanted.on_cpu else warm_bytes(pool, role))


def _kv_bytes(
    pool: InferencePool, role: WorkerRole, wanted: VllmConfig, size: ModelSize | None
) -> int | None:
    """None leaves it to vLLM, which fills the device. On a CPU, that would be the whole machine."""
    cache = pool.spec.workers(role).kv_cache
    if cache.hot.size is not None:
        return to_bytes(cache.hot.size)
    if not wanted.on_cpu:
        return None
    if size is None:
        return _UNKNOWN_KV_BYTES
    context = pool.spec.models[0].max_context or size.max_context
    token_bytes = size.token_bytes(cache.format)
    return max(DEFAULT_CONTEXTS * context * token_bytes, _LEAST_KV_BYTES)


def _per_device(total: int | None, devices: int) -> int | None:
    return None if total is None else max(total // devices, 1)
