"""Which fields go with which engine, and the mismatched vLLM pairs that the API server can see.

`handoff.py` finds the others, which need the AcceleratorClasses or a reading of the arguments.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from tercet_core.resources.base import ValidationRule

_VERSION = ":v?[0-9]+[.][0-9]+[.][0-9]+"
OPT_OUT = "or set vllm.checkPair to false"


def version_of(image: str | None) -> tuple[int, ...] | None:
    """The release that an image's tag starts with, if any."""
    match = re.search(_VERSION, image or "")
    return tuple(map(int, match[0].lstrip(":v").split("."))) if match else None


def is_checked(spec: Any) -> bool:
    """Whether the roles must be able to hand KV over."""
    return spec.engine == "vllm" and spec.prefill.replicas != 0 and (not spec.vllm or spec.vllm.check_pair)


def block_size(spec: Any, role: Any) -> int | None:
    return next((it.block_size for it in (role.vllm, spec.vllm) if it and it.block_size), None)


def _under(engine: str, message: str, cel: str, holds: Callable[[Any], bool]) -> ValidationRule:
    return ValidationRule(
        message, f"self.engine != '{engine}' || ({cel})", lambda it: it.engine != engine or holds(it)
    )


def _of_pair(message: str, cel: str, holds: Callable[[Any], bool]) -> ValidationRule:
    unchecked = (
        "self.engine != 'vllm' || self.?prefill.?replicas.orValue(1) == 0 || "
        "!self.?vllm.?checkPair.orValue(true)"
    )
    return ValidationRule(
        f"{message}, {OPT_OUT}", f"{unchecked} || ({cel})", lambda it: not is_checked(it) or holds(it)
    )


def _each(cel: str) -> tuple[str, str]:
    return cel.replace("ROLE", "prefill"), cel.replace("ROLE", "decode")


def _not_for_vllm(field: str, value: Callable[[Any], object]) -> Iterator[ValidationRule]:
    """A field of either worker role. `value` gets it from a role."""

    def rule(role: str) -> ValidationRule:
        return _under(
            "vllm",
            f"{role}.{field} needs engine: tercet; set that, or remove it",
            f"!self.?{role}.?{field.replace('.', '.?')}.hasValue()",
            lambda it: value(it.workers(role)) is None,
        )

    return map(rule, ("prefill", "decode"))


def _blocks_divide(spec: Any) -> bool:
    prefill, decode = block_size(spec, spec.prefill), block_size(spec, spec.decode)
    return not prefill or not decode or decode % prefill == 0


_FORMATS = _each("self.?ROLE.?kvCache.?format.orValue('auto')")
_DEVICES = _each("self.?ROLE.?devices.orValue(1)")
_BLOCKS = _each("self.?ROLE.?vllm.?blockSize.orValue(self.?vllm.?blockSize.orValue(0))")
_HAS_VERSION = _each(f"has(self.ROLE) && has(self.ROLE.image) && self.ROLE.image.matches('{_VERSION}')")
_VERSIONS = _each(f"self.ROLE.image.find('{_VERSION}').find('[0-9.]+')")

ENGINE_RULES = (
    _under(
        "tercet",
        "vllm, prefill.vllm and decode.vllm need engine: vllm; set that, or remove them",
        "!has(self.vllm) && !self.?prefill.?vllm.hasValue() && !self.?decode.?vllm.hasValue()",
        lambda it: (it.vllm, it.prefill.vllm, it.decode.vllm) == (None, None, None),
    ),
    _under(
        "tercet",
        "weights: fp8 needs engine: vllm; set that, or use auto or bf16",
        "self.models.all(model, model.weights != 'fp8')",
        lambda it: all(model.weights != "fp8" for model in it.models),
    ),
    _under(
        "vllm",
        "weights: int8 needs engine: tercet; set that, or use auto, bf16 or fp8",
        "self.models.all(model, model.weights != 'int8')",
        lambda it: all(model.weights != "int8" for model in it.models),
    ),
    _under(
        "vllm",
        "profile: speed needs engine: tercet; set that, or use throughput",
        "self.profile != 'speed'",
        lambda it: it.profile != "speed",
    ),
    _under(
        "vllm",
        "a vLLM server holds one model; give each of models its own pool",
        "size(self.models) == 1",
        lambda it: len(it.models) == 1,
    ),
    _under(
        "vllm",
        "vLLM sends KV as it holds it; remove kvTransfer.format",
        "self.?kvTransfer.?format.orValue('auto') == 'auto'",
        lambda it: it.kv_transfer.format == "auto",
    ),
    _under(
        "vllm",
        "vLLM holds KV in the weights' format; with weights: bf16, kvCache.format must be auto or bf16",
        "self.models.all(model, model.weights != 'bf16') || "
        + " && ".join(f"{it} in ['auto', 'bf16']" for it in _FORMATS),
        lambda it: (
            it.models[0].weights != "bf16"
            or {it.prefill.kv_cache.format, it.decode.kv_cache.format} <= {"auto", "bf16"}
        ),
    ),
    _under(
        "vllm",
        "vllm.metricsNamespaces has no use with networkPolicy.enabled false; remove one of them",
        "!self.?vllm.?metricsNamespaces.hasValue() || self.?networkPolicy.?enabled.orValue(true)",
        lambda it: not it.vllm or it.vllm.metrics_namespaces is None or it.network_policy.enabled,
    ),
    *_not_for_vllm("kvCache.cold", lambda role: role.kv_cache.cold),
    *_not_for_vllm("weightMemory", lambda role: role.weight_memory),
    _of_pair(
        "vLLM cannot convert KV; give prefill and decode the same kvCache.format",
        "{} in [{}]".format(*_FORMATS),  # The API server takes `==` between these to be too costly.
        lambda it: it.prefill.kv_cache.format == it.decode.kv_cache.format,
    ),
    _of_pair(
        "vLLM splits KV evenly between devices; make one role's devices a multiple of the other's",
        "{0} % {1} == 0 || {1} % {0} == 0".format(*_DEVICES),
        lambda it: it.prefill.devices % it.decode.devices == 0 or it.decode.devices % it.prefill.devices == 0,
    ),
    _of_pair(
        "vLLM can only join KV blocks; make decode's vllm.blockSize a multiple of prefill's",
        "{0} == 0 || {1} % {0} == 0".format(*_BLOCKS),
        _blocks_divide,
    ),
    _of_pair(
        "two versions of vLLM cannot pair; give prefill.image and decode.image the same one",
        f"!({' && '.join(_HAS_VERSION)}) || {' == '.join(_VERSIONS)}",
        lambda it: len({version_of(it.prefill.image), version_of(it.decode.image)} - {None}) < 2,
    ),
)
