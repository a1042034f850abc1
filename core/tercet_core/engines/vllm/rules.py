"""The checks of a vLLM pool that the API server makes too: unsupported fields, and mismatched roles.

`handoff.py` finds the mismatches that need the AcceleratorClasses or a reading of the arguments.
"""

import re
from collections.abc import Callable
from functools import partial

from tercet_core.engines.driver import engine_rule
from tercet_core.resources.base import ValidationRule
from tercet_core.resources.parallelism import tensor_size_in_cel
from tercet_core.resources.pool import PoolSpec, WorkerSpec
from tercet_core.settings.process import WORKER_ROLES

OPT_OUT = "or set vllm.checkPair to false"
_VERSION = ":v?[0-9]+[.][0-9]+[.][0-9]+"
_EMBEDS = "(has(self.models[0].task) && self.models[0].task == 'embed')"
_UNCHECKED = (
    "self.engine != 'vllm' || self.?prefill.?replicas.orValue(1) == 0 || !self.?vllm.?checkPair.orValue(true)"
    f" || {_EMBEDS}"
)
_rule = partial(engine_rule, "vllm")


def version_of(image: str | None) -> tuple[int, ...] | None:
    """The release that an image's tag starts with, if any."""
    match = re.search(_VERSION, image or "")
    return tuple(map(int, match[0].lstrip(":v").split("."))) if match else None


def pair_is_checked(spec: PoolSpec) -> bool:
    """Whether prefill must be able to hand KV to decode. `_UNCHECKED` is its negation in CEL."""
    has_prefill = spec.prefill.replicas != 0 and not spec.embeds
    return spec.engine == "vllm" and has_prefill and (not spec.vllm or spec.vllm.check_pair)


def block_size(spec: PoolSpec, workers: WorkerSpec) -> int | None:
    return next((it.block_size for it in (workers.vllm, spec.vllm) if it and it.block_size), None)


def _pair_rule(message: str, fix: str, cel: str, holds: Callable[[PoolSpec], bool]) -> ValidationRule:
    cel, fix = f"{_UNCHECKED} || ({cel})", f"{fix}, {OPT_OUT}"
    return ValidationRule(message, cel, lambda it: not pair_is_checked(it) or holds(it), fix)


def _unsupported(role: str, field: str, read: Callable[[WorkerSpec], object]) -> ValidationRule:
    """Refuses a field of a worker role. `read` gets the field's value."""
    return _rule(
        f"{role}.{field} needs engine: tercet",
        "set that, or remove it",
        f"!self.?{role}.?{field.replace('.', '.?')}.hasValue()",
        lambda it: read(getattr(it, role)) is None,
    )


def _blocks_divide(spec: PoolSpec) -> bool:
    prefill, decode = block_size(spec, spec.prefill), block_size(spec, spec.decode)
    return not prefill or not decode or decode % prefill == 0


def _tensor_sizes_divide(spec: PoolSpec) -> bool:
    fewer, more = sorted((spec.prefill.tensor_size, spec.decode.tensor_size))
    return more % fewer == 0


def _moves_kv(spec: PoolSpec) -> bool:
    transfers = (it.transfer is not None for it in (spec.vllm, spec.decode.vllm) if it)
    return spec.decode.kv_cache.warm is not None or any(transfers)


def _for_each_role(cel: str) -> list[str]:
    return [cel.replace("ROLE", role) for role in WORKER_ROLES]


_FORMATS = _for_each_role("self.?ROLE.?kvCache.?format.orValue('auto')")
_TENSOR_SIZES = _for_each_role(tensor_size_in_cel("self.?ROLE"))
_BLOCKS = _for_each_role("self.?ROLE.?vllm.?blockSize.orValue(self.?vllm.?blockSize.orValue(0))")
_HAS_VERSION = _for_each_role(
    f"has(self.ROLE) && has(self.ROLE.image) && self.ROLE.image.matches('{_VERSION}')"
)
_VERSIONS = _for_each_role(f"self.ROLE.image.find('{_VERSION}').find('[0-9.]+')")

VLLM_RULES = (
    _rule(
        "weights: int8 needs engine: tercet",
        "set that, or use auto, bf16 or fp8",
        "self.models.all(model, model.weights != 'int8')",
        lambda it: all(model.weights != "int8" for model in it.models),
    ),
    _rule(
        "profile: speed needs engine: tercet",
        "set that, or use throughput",
        "self.profile != 'speed'",
        lambda it: it.profile != "speed",
    ),
    _rule(
        "a vLLM server holds one model",
        "give each of models its own pool",
        "size(self.models) == 1",
        lambda it: len(it.models) == 1,
    ),
    _rule(
        "vLLM sends KV as it holds it",
        "remove kvTransfer.format",
        "self.?kvTransfer.?format.orValue('auto') == 'auto'",
        lambda it: it.kv_transfer.format == "auto",
    ),
    _rule(
        "vLLM holds KV in the weights' format",
        "with weights: bf16, kvCache.format must be auto or bf16",
        "self.models.all(model, model.weights != 'bf16') || "
        + " && ".join(f"{it} in ['auto', 'bf16']" for it in _FORMATS),
        lambda it: (
            it.models[0].weights != "bf16"
            or {it.prefill.kv_cache.format, it.decode.kv_cache.format} <= {"auto", "bf16"}
        ),
    ),
    _rule(
        "vllm.metricsNamespaces has no use with networkPolicy.enabled false",
        "remove one of them",
        "!self.?vllm.?metricsNamespaces.hasValue() || self.?networkPolicy.?enabled.orValue(true)",
        lambda it: not it.vllm or it.vllm.metrics_namespaces is None or it.network_policy.enabled,
    ),
    _rule(
        "task: embed has no prefill workers",
        "remove prefill, and size the pool with decode",
        f"!{_EMBEDS} || (self.?prefill.?replicas.orValue(0) == 0 && !self.?prefill.?autoscale.hasValue())",
        lambda it: not (it.embeds and (it.prefill.replicas or it.prefill.autoscale)),
    ),
    _rule(
        "task: embed moves no KV",
        "remove decode.kvCache.warm and vllm.transfer",
        f"!{_EMBEDS} || !(self.?decode.?kvCache.?warm.hasValue() || self.?vllm.?transfer.hasValue()"
        " || self.?decode.?vllm.?transfer.hasValue())",
        lambda it: not (it.embeds and _moves_kv(it)),
    ),
    *(_unsupported(role, "kvCache.cold", lambda it: it.kv_cache.cold) for role in WORKER_ROLES),
    *(_unsupported(role, "weightMemory", lambda it: it.weight_memory) for role in WORKER_ROLES),
    _pair_rule(
        "vLLM cannot convert KV",
        "give prefill and decode the same kvCache.format",
        "{} in [{}]".format(*_FORMATS),  # The API server's cost estimate refuses `==` between these.
        lambda it: it.prefill.kv_cache.format == it.decode.kv_cache.format,
    ),
    _pair_rule(
        "vLLM splits KV evenly between devices",
        "make one role's tensor size (devices x nodes, unless parallelism is set) a multiple of the other's",
        "{0} % {1} == 0 || {1} % {0} == 0".format(*_TENSOR_SIZES),
        _tensor_sizes_divide,
    ),
    _pair_rule(
        "vLLM can only join KV blocks",
        "make decode's vllm.blockSize a multiple of prefill's",
        "{0} == 0 || {1} % {0} == 0".format(*_BLOCKS),
        _blocks_divide,
    ),
    _pair_rule(
        "two versions of vLLM cannot pair",
        "give prefill.image and decode.image the same one",
        f"!({' && '.join(_HAS_VERSION)}) || {' == '.join(_VERSIONS)}",
        lambda it: len({version_of(it.prefill.image), version_of(it.decode.image)} - {None}) < 2,
    ),
)
