"""Whether vLLM can hand KV from a pool's prefill role to its decode role. Pure.

vLLM compares the two only at the first transfer, and both stay healthy when that fails.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tercet_core.engines.vllm.config import EXTRA, VllmConfig, vllm_config
from tercet_core.engines.vllm.rules import OPT_OUT, is_checked, version_of
from tercet_core.errors import ManifestError
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool
from tercet_core.roles.gateway import accelerator_for
from tercet_core.settings.process import WORKER_ROLES

_SAME_DTYPE = {"half": "float16", "float": "float32"}
_VERSION = "vLLM version"
_BLACKWELL = re.compile(r"\bG?B[123]00\b")
"""On these GPUs vLLM prefers FlashInfer, and on NVIDIA's others FlashAttention."""


def check_pair(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> None:
    prefill, decode = _roles(pool, accelerators)
    if is_checked(pool.spec) and (faults := list(_faults(prefill, decode))):
        raise ManifestError(
            f"spec.decode: vLLM cannot take KV from this prefill role: {'; '.join(faults)}; "
            f"change one of the roles, {OPT_OUT}"
        )


def pairing(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> str:
    """The same for both roles. An edit after which new servers could not pair with old ones changes it."""
    roles = _roles(pool, accelerators)
    facts = [_must_match(role) | {"block size": role.options.get("--block-size")} for role in roles]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _roles(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> list[VllmConfig]:
    return [vllm_config(pool, role, accelerator_for(pool, role, accelerators)) for role in WORKER_ROLES]


def _faults(prefill: VllmConfig, decode: VllmConfig) -> Iterator[str]:
    ours, theirs = _must_match(prefill), _must_match(decode)
    for name, value in ours.items():
        if value != theirs[name] and not (name == _VERSION and None in (value, theirs[name])):
            yield f"{name} is {_show(value)} for prefill and {_show(theirs[name])} for decode"
    sent, taken = (role.options.get("--block-size") for role in (prefill, decode))
    if (sent is None) != (taken is None):
        yield "only one role sets its block size, and the other's depends on its hardware"
    elif sent and taken and taken % sent:
        yield f"decode's block size, {taken}, is not a multiple of prefill's, {sent}"
    elif sent != taken and ours["transfer_mode"] != "pull":
        yield f"block sizes {sent} and {taken} may differ only with transfer_mode pull"
    fewer, more = sorted(role.options["--tensor-parallel-size"] for role in (prefill, decode))
    if more % fewer:
        yield f"tensor-parallel size {more} is not a multiple of {fewer}"


def _must_match(role: VllmConfig) -> dict[str, Any]:
    """What vLLM's handshake compares, and what changes the values in KV. Both roles have one model."""
    options, extra = role.options, role.transfer.get(EXTRA, {})
    dtype = str(options.get("--dtype", "auto"))
    return {
        _VERSION: _version(role.image),
        "--attention-backend": _attention(role),
        "--dtype": _SAME_DTYPE.get(dtype, dtype),
        "--kv-cache-dtype": options.get("--kv-cache-dtype", "auto"),
        "--quantization": options.get("--quantization"),
        "--hf-overrides": options.get("--hf-overrides"),
        "--disable-hybrid-kv-cache-manager": options.get("--disable-hybrid-kv-cache-manager", False),
        "the draft model": _draft(options),
        "kv_connector": role.transfer["kv_connector"],
        "transfer_mode": extra.get("transfer_mode", "pull"),
        "bidirectional_kv_xfer": extra.get("bidirectional_kv_xfer", False),
    }


def _version(image: str | None) -> str | None:
    """The release in the tag, or else the whole tag. None for an image that is named by digest alone."""
    if release := version_of(image):
        return ".".join(map(str, release))
    name, by_digest, _ = (image or "@").partition("@")
    return name.rpartition("/")[2].partition(":")[2] or (None if by_digest else "latest")


def _attention(role: VllmConfig) -> str:
    options = role.options
    if named := options.get("--attention-backend") or _section(options, "--attention-config").get("backend"):
        return str(named).upper()
    scheduling = role.accelerator.spec.scheduling
    if _BLACKWELL.search(scheduling.node_selector.get("nvidia.com/gpu.product", "")):
        return "Blackwell's default"
    vendor = (scheduling.resource_name or "CPU").partition("/")[0]
    return f"{vendor}'s default"


def _draft(options: dict[str, Any]) -> dict[str, Any] | None:
    """Only one that reads the model's hidden states shares its KV cache."""
    config = _section(options, "--speculative-config")
    given = {key: options.get(f"--spec-{key}", config.get(key)) for key in ("method", "model")}
    draft: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    return draft if re.search("eagle|mtp|dflash", str(draft).lower()) else None


def _section(options: dict[str, Any], name: str) -> dict[str, Any]:
    value = options.get(name)
    return value if isinstance(value, dict) else {}


def _show(value: object) -> str:
    return "unset" if value is None else (value if isinstance(value, str) else json.dumps(value))[:80]
