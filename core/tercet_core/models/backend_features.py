"""Which features of a model each back end runs. One that ignored a feature would give wrong answers."""

from collections.abc import Collection
from typing import get_args

from tercet_core.errors import UnsupportedModelError
from tercet_core.shape import Feature, ModelShape

_TORCH: frozenset[Feature] = frozenset(get_args(Feature))
_FUSED: frozenset[Feature] = frozenset()
BUILT_IN_FEATURES = {"fused": _FUSED, "torch": _TORCH, "torch-cuda": _TORCH}
"""By back end. A vendor's declares its own, as the attribute `features` of its `load` function."""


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
