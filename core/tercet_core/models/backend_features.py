"""Which features of a model each back end runs. One that ignored a feature would give wrong answers."""

from collections.abc import Collection
from pathlib import Path
from typing import get_args

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.engine_shape import read_shape
from tercet_core.settings.process import ModelSettings
from tercet_core.shape import Feature, ModelShape

_TORCH: frozenset[Feature] = frozenset(get_args(Feature))
_FUSED: frozenset[Feature] = frozenset(
    (
        "linear RoPE",
        "YaRN",
        "layers without RoPE",
        "multipliers",
        "sliding windows",
        "experts",
        "quantised checkpoints",
    )
)
BUILT_IN_FEATURES = {"fused": _FUSED, "torch": _TORCH, "torch-cuda": _TORCH}
"""By back end. A vendor's declares its own, as the attribute `features` of its `load` function."""


def runnable_shape(
    model: ModelSettings, folder: Path, backend: str, features: Collection[str] | None
) -> ModelShape:
    """The shape to give a back end, if its `features` suffice. None: they are not known, so they may."""
    try:
        shape = read_shape(folder)
        shape = shape.for_context(shape.context(model.max_context))
        require_features(shape, backend, shape.features if features is None else features)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"model {model.name}: {error}") from None
    return shape


def require_features(shape: ModelShape, backend: str, features: Collection[str]) -> None:
    """Refuses a model that needs more than `features`. `shape` is what `ModelShape.for_context` gave."""
    if not (missing := sorted(shape.features.difference(features), key=str.lower)):
        return
    fixes = []
    if missing == ["sliding windows"]:
        fixes.append(f"set maxContext to {shape.sliding_window} or less")
    if shape.features <= _TORCH:
        fixes.append("choose the accelerator cpu-torch or a GPU")
    raise UnsupportedModelError(
        f"{shape.family} needs {', '.join(missing)}, which the {backend} back end lacks; "
        + ", or ".join([*fixes, "set engine: vllm"])
    )
