"""Which engines and back ends can run a model, as far as its config says. No I/O."""

from collections.abc import Callable
from functools import partial

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.backend_features import BUILT_IN_FEATURES, require_features
from tercet_core.models.config import ModelConfig
from tercet_core.models.engine_shape import derive_shape
from tercet_core.models.task import NEEDS_VLLM
from tercet_core.settings.process import Task
from tercet_core.settings.reports import EngineSupport


def engine_support(
    config: ModelConfig, max_context: int | None, task: Task = "generate"
) -> list[EngineSupport]:
    """`max_context` is the manifest's."""
    checks: dict[tuple[str, str | None], Callable[[ModelConfig, int | None], str]] = {
        ("tercet", "fused"): partial(_check_backend, "fused"),
        ("tercet", "torch"): partial(_check_backend, "torch"),
        ("vllm", None): _check_vllm,
    }
    found = []
    for (engine, backend), check in checks.items():
        try:
            if task == "embed" and backend:
                raise UnsupportedModelError(NEEDS_VLLM)
            runs, reason = True, check(config, max_context)
        except UnsupportedModelError as error:
            runs, reason = False, str(error)
        found.append(EngineSupport(engine=engine, backend=backend, runs=runs, reason=reason))
    return found


def _check_backend(backend: str, config: ModelConfig, max_context: int | None) -> str:
    shape = derive_shape(config)
    require_features(shape.for_context(shape.context(max_context)), backend, BUILT_IN_FEATURES[backend])
    return ""


def _check_vllm(config: ModelConfig, max_context: int | None) -> str:
    """Only vLLM knows its architectures, and its arguments can change the config. This gives conditions."""
    classes = config.fields.get("architectures")
    name = classes[0] if isinstance(classes, list) and classes else f"model_type {config.model_type}"
    has_code = "AutoConfig" in str(config.fields.get("auto_map"))
    condition = f"if its version has {name}"
    if max_context and max_context > (longest := config.vllm_context(max_context)):
        condition += f", and --hf-overrides extends its context of {longest} to maxContext"
    return condition + ("; its config may need --trust-remote-code" if has_code else "")
