"""One layer's MLP, or its mixture of experts. Inputs and outputs are [token][hidden]."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tercet.conform.kv import Floats
from tercet.conform.reference.weights import Weights, log_softmax, sigmoid
from tercet_core.shape import ClampedActivation, Experts, GroupedRouting


def mlp(
    hidden: Floats, weights: Weights, prefix: str = "", clamped: ClampedActivation | None = None
) -> Floats:
    gate, up = (weights.linear(f"{prefix}{part}_proj", hidden) for part in ("gate", "up"))
    if clamped:
        gate, up = np.minimum(gate, clamped.limit), up.clip(-clamped.limit, clamped.limit) + 1
    activated = gate * sigmoid(gate * np.float32(clamped.alpha if clamped else 1))
    return weights.linear(f"{prefix}down_proj", activated * up)


def mixture(hidden: Floats, experts: Experts, layer: Weights, weights_of: Callable[[int], Weights]) -> Floats:
    chosen, shares = _route(hidden, experts, layer)
    output = mlp(hidden, layer, "shared_") if experts.shared_size else np.zeros_like(hidden)
    for expert in np.unique(chosen).tolist():
        tokens, ranks = np.nonzero(chosen == expert)
        result = mlp(hidden[tokens], weights_of(expert), clamped=experts.activation)
        output[tokens] += shares[tokens, ranks, None] * result
    return output


def _route(hidden: Floats, experts: Experts, layer: Weights) -> tuple[NDArray[np.intp], Floats]:
    """Each token's experts, and their shares of its output."""
    logits, grouped = layer.linear("router", hidden), experts.grouped_routing
    scores = sigmoid(logits) if grouped else np.exp(log_softmax(logits))
    ranking = _in_best_groups(scores + layer["choice_bias"], grouped) if grouped else logits
    chosen = np.argsort(-ranking, kind="stable")[:, : experts.chosen]
    shares = np.take_along_axis(scores, chosen, axis=-1)
    if experts.normalised:
        shares /= shares.sum(-1, keepdims=True) + 1e-20
    return chosen, shares * np.float32(grouped.scale if grouped else 1)


def _in_best_groups(scores: Floats, routing: GroupedRouting) -> Floats:
    groups = scores.reshape(len(scores), routing.groups, -1).copy()
    best_first = np.argsort(-np.sort(groups)[..., -2:].sum(-1), kind="stable")
    groups[np.arange(len(scores))[:, None], best_first[:, routing.chosen_groups :]] = -np.inf
    return groups.reshape(scores.shape)
