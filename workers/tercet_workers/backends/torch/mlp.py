"""A layer's MLP, or its mixture of experts. Each takes and returns [token][hidden]."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tercet_core.shape import ClampedActivation, Experts, GroupedRouting
from tercet_workers.backends.torch.operators import Operators
from tercet_workers.backends.torch.weights import WeightLoader


class Mlp:
    """A gated MLP."""

    def __init__(self, weights: WeightLoader, activate: Callable[[Tensor], Tensor], prefix: str = "") -> None:
        self._gate_up = weights.linear(f"{prefix}gate_proj", f"{prefix}up_proj")
        self._activate = activate
        self._down = weights.linear(f"{prefix}down_proj")

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._down(self._activate(self._gate_up(hidden)))


class MixtureOfExperts:
    """Routes each token, and runs each expert once on all the tokens that chose it.

    The host reads how many tokens each expert has, so this cannot be part of a CUDA graph.
    """

    def __init__(self, experts: Experts, weights: WeightLoader, operators: Operators) -> None:
        self._shape = experts
        self._router = weights.in_f32().linear("router")  # In bf16, close scores would tie.
        self._choice_bias = weights.vector("choice_bias") if experts.grouped_routing else None
        activate = partial(_clamped, experts.activation) if experts.activation else operators.activate
        self._experts = [Mlp(weights.in_expert(expert), activate) for expert in range(experts.count)]
        self._shared = Mlp(weights, activate, "shared_") if experts.shared_size else None

    def __call__(self, hidden: Tensor) -> Tensor:
        chosen, shares = (part.flatten() for part in self._route(self._router(hidden.float())))
        order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=self._shape.count).tolist()
        by_expert = (torch.split(part, counts) for part in (order // self._shape.chosen, shares[order, None]))
        output = (
            self._shared(hidden).float() if self._shared else torch.zeros_like(hidden, dtype=torch.float32)
        )
        for expert, tokens, share in zip(self._experts, *by_expert, strict=True):
            if len(tokens):
                output.index_add_(0, tokens, expert(hidden[tokens]) * share)
        return output.to(hidden.dtype)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, as [token][choice]."""
        shape, routing = self._shape, self._shape.grouped_routing
        if routing and self._choice_bias is not None:
            scores = logits.sigmoid()
            ranked = _in_best_groups(scores + self._choice_bias, routing)
        else:
            scores, ranked = logits.softmax(-1), logits
        chosen = ranked.topk(shape.chosen).indices
        shares = scores.gather(1, chosen)
        if shape.normalised:
            shares /= shares.sum(-1, keepdim=True) + 1e-20  # Sigmoids can all be 0.
        return chosen, shares * routing.scale if routing else shares


def _in_best_groups(scores: Tensor, routing: GroupedRouting) -> Tensor:
    """The scores, with minus infinity for the experts of all other groups."""
    groups = scores.view(len(scores), routing.groups, -1)
    totals = groups.topk(2).values.sum(-1)
    penalty = torch.full_like(totals, -math.inf).scatter_(1, totals.topk(routing.chosen_groups).indices, 0)
    return (groups + penalty[..., None]).flatten(1)


def _clamped(activation: ClampedActivation, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return ((up + 1) * gate * (activation.alpha * gate).sigmoid()).to(gate_up.dtype)
