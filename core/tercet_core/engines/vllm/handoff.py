"""Checks that vLLM can hand KV from a pool's prefill group to its decode group.

vLLM itself compares the two only at the first transfer, and both report healthy when that fails.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tercet_core.engines.driver import IncompatibleGroupsError, WorkerPlacement
from tercet_core.engines.vllm.config import EXTRA, VllmConfig
from tercet_core.engines.vllm.images import image_options
from tercet_core.engines.vllm.rules import OPT_OUT, version_of

_SAME_DTYPE = {"half": "float16", "float": "float32"}
_VERSION = "vLLM version"
_PULL_CONNECTORS = ("NixlConnector", "NixlPullConnector")
_BLACKWELL = re.compile(r"\bG?B[123]00\b")
"""On these GPUs vLLM prefers FlashInfer, and on NVIDIA's others FlashAttention."""


def check_pair(prefill: VllmConfig, decode: VllmConfig) -> None:
    ours, theirs = _must_match(prefill), _must_match(decode)
    differing = [
        name
        for name, value in ours.items()
        if value != theirs[name] and not (name == _VERSION and None in (value, theirs[name]))
    ]
    errors = [f"{it} is {_show(ours[it])} for prefill and {_show(theirs[it])} for decode" for it in differing]
    errors += _layout_errors(prefill, decode, ours["transfer_mode"])
    if errors:
        message = f"vLLM cannot take KV from this prefill role: {'; '.join(errors)}"
        fix = f"change one of the roles, {OPT_OUT}"
        raise IncompatibleGroupsError(decode.group.path, message, fix, differing)


def pairing_digest(configs: Sequence[VllmConfig], placement: WorkerPlacement, *, images: bool) -> str:
    """A digest of both groups' settings. It changes when new servers could not pair with old ones."""
    facts = [_must_match(it) | {"block size": it.options.get("--block-size")} for it in configs]
    facts += map(image_options, configs) if images else ()
    if placement.model_facts.folders:  # The handshake compares the text that names the model.
        facts.append({"model": "folder"})
    if not (configs[-1].has_connector or placement.older_pods):
        facts.append({"decode's connector": None})
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _layout_errors(prefill: VllmConfig, decode: VllmConfig, transfer_mode: str) -> Iterator[str]:
    """Block sizes and tensor-parallel sizes may differ, but only by a whole factor."""
    sent, taken = (config.options.get("--block-size") for config in (prefill, decode))
    if (sent is None) != (taken is None):
        yield "only one role sets its block size, and the other's depends on its hardware"
    elif sent and taken and taken % sent:
        yield f"decode's block size, {taken}, is not a multiple of prefill's, {sent}"
    elif sent != taken and transfer_mode != "pull":
        yield f"block sizes {sent} and {taken} may differ only with transfer_mode pull"
    fewer, more = sorted(config.layout.tensor for config in (prefill, decode))
    if more % fewer:
        yield f"tensor-parallel size {more} is not a multiple of {fewer}"
    if decode.transfer["kv_connector"].startswith("Nixl"):
        for kind, size in (("pipeline", decode.layout.pipeline), ("prefill-context", decode.layout.context)):
            if size > 1:
                yield f"decode has {kind}-parallel size {size}, and NIXL allows only tensor or data there"
    # Stages in `vllm.args` pass, since existing pools serve that way, with decode reading prompts again.
    given = prefill.group.spec.parallelism
    pulls = decode.transfer["kv_connector"] in _PULL_CONNECTORS and transfer_mode == "pull"
    if pulls and given and given.pipeline > 1:
        yield f"prefill has {given.pipeline} pipeline stages, and NIXL pulls KV only from a single stage"


def _must_match(config: VllmConfig) -> dict[str, Any]:
    """The settings that vLLM's handshake compares, and those that change the values in KV."""
    options, extra = config.options, config.transfer.get(EXTRA, {})
    dtype = str(options.get("--dtype", "auto"))
    return {
        _VERSION: _version(config.image),
        "--attention-backend": _attention(config),
        "--dtype": _SAME_DTYPE.get(dtype, dtype),
        "--kv-cache-dtype": options.get("--kv-cache-dtype", "auto"),
        "--quantization": options.get("--quantization"),
        "--hf-overrides": options.get("--hf-overrides"),
        "--disable-hybrid-kv-cache-manager": options.get("--disable-hybrid-kv-cache-manager", False),
        "the draft model": _draft(options),
        "kv_connector": config.transfer["kv_connector"],
        "transfer_mode": extra.get("transfer_mode", "pull"),
        "bidirectional_kv_xfer": extra.get("bidirectional_kv_xfer", False),
    }


def _version(image: str | None) -> str | None:
    """The release in the tag, or else the whole tag. None for an image that is named by digest alone."""
    if release := version_of(image):
        return ".".join(map(str, release))
    name, by_digest, _ = (image or "@").partition("@")
    return name.rpartition("/")[2].partition(":")[2] or (None if by_digest else "latest")


def _attention(config: VllmConfig) -> str:
    options = config.options
    if named := options.get("--attention-backend") or _section(options, "--attention-config").get("backend"):
        return str(named).upper()
    if _BLACKWELL.search(config.scheduling.node_selector.get("nvidia.com/gpu.product", "")):
        return "Blackwell's default"
    return f"{config.vendor}'s default"


def _draft(options: dict[str, Any]) -> dict[str, Any] | None:
    """The draft model, if it reads the model's hidden states. Only then does it share the KV cache."""
    config = _section(options, "--speculative-config")
    given = {key: options.get(f"--spec-{key}", config.get(key)) for key in ("method", "model")}
    draft: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    return draft if re.search("eagle|mtp|dflash", str(draft).lower()) else None


def _section(options: dict[str, Any], name: str) -> dict[str, Any]:
    value = options.get(name)
    return value if isinstance(value, dict) else {}


def _show(value: object) -> str:
    return "unset" if value is None else (value if isinstance(value, str) else json.dumps(value))[:80]
