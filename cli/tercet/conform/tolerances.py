"""How far a worker's numbers may be from the reference's, and how that is measured.

Where two experts nearly tie, rounding decides between them, and a right worker's numbers for that token are
then far from the reference's. That happens to a few tokens, and a fault affects most. So wherever routing
can have had an effect, the worst few are left out.
"""

from collections.abc import Sequence

import numpy as np

from tercet.conform.kv import PLAIN, ROTATED, Floats, Kv
from tercet_core.shape import ModelShape

ROUNDING = 0.03
"""The relative error allowed where rounding has not added up over layers."""
KV_TOLERANCE = 0.15
"""The relative error allowed in any layer of a page."""
LOGPROB_TOLERANCE = 0.3
"""The largest mean difference from the reference, over the likeliest tokens."""
ROUTED_POSITIONS = 12
"""How many output tokens of a model with experts are compared. The worse half is left out."""
_REROUTED_TOKENS = 1 / 8


def kv_errors(shape: ModelShape, kv: Kv, expected: Kv) -> Floats:
    """The relative RMS error of each [layer][ROTATED, PLAIN][KV head], for the layers of `expected`."""
    errors = np.zeros((len(expected.layers), 2, max(it.heads for it in kv.spec.by_layer)), np.float32)
    left_out = 0
    for layer in range(len(errors)):
        for part in (ROTATED, PLAIN):
            ours, theirs = kv.part(layer, part), expected.part(layer, part)
            errors[layer, part, : len(ours)] = _relative_errors(ours, theirs, left_out)
        if shape.experts_of(layer):
            left_out = int(kv.tokens * _REROUTED_TOKENS)
    return errors


def logprob_error(shape: ModelShape, by_position: Sequence[float]) -> float:
    if not np.isfinite(by_position).all():
        return np.inf
    return float(np.median(by_position) if shape.experts else max(by_position))


def _relative_errors(heads: Floats, expected: Floats, left_out: int) -> Floats:
    with np.errstate(all="ignore"):
        by_token = np.square(heads - expected).sum(-1)
        kept = np.sort(by_token)[:, : by_token.shape[1] - left_out]
        errors = np.sqrt(kept.mean(-1) / (np.square(expected).sum(-1).mean(-1) + 1e-30))
    result: Floats = np.where(np.isfinite(by_token).all(-1), errors, np.inf)
    return result
