"""Compares a mixture of experts with transformers at every position, by giving transformers the same experts.

Where a router's scores nearly tie, rounding decides between two experts, and the answers then differ by more
than rounding alone would make them. So choices and arithmetic are checked apart: each choice must be as good
as the router's own but for a small gap, and the answers with those choices must be within the tolerance.
"""

from unittest import mock

import numpy as np

from tercet_workers.backends.base import Row
from tercet_workers.backends.fused import _native
from tercet_workers.backends.fused.backend import FusedBackend
from tercet_workers.backends.torch.mlp import MixtureOfExperts
from workers.backends.harness import by_token, logprobs_throughout, pages_for
from workers.backends.schedules import EVERYTHING

CLEAR_MARGIN = 0.1
"""Between two experts' logits, beyond which rounding does not decide. Logits spread by about 1."""


def logprobs_and_experts(backend, tokens, shape):
    """`logprobs_throughout`, and the chosen experts as [layer with experts][token][choice]."""
    chosen, count = [], len(tokens)
    if isinstance(backend, FusedBackend):
        row = Row(tokens, 0, count, range(pages_for(count)), count, EVERYTHING)
        for layer in range(shape.layers):
            [samples] = backend.run([row], range(layer, layer + 1))
            if shape.experts_of(layer):
                chosen.append([_native.chosen_experts(backend._open(), token) for token in range(count)])
        return np.array([*map(by_token, samples)]), np.array(chosen)

    def recording(self, logits, route=MixtureOfExperts._route):
        experts, shares = route(self, logits)
        chosen.append(experts.numpy())
        return experts, shares

    with mock.patch.object(MixtureOfExperts, "_route", recording):
        return logprobs_throughout(backend, tokens), np.array(chosen)


def hook_routers(model, hook):
    """`hook` gets each transformers router's logits, shares and experts, and may replace them."""
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, __, output: hook(output))


class GivenExperts:
    """A hook that makes softmax routers choose these experts, for one forward pass."""

    def __init__(self, chosen, shape):
        self._chosen, self._normalised = iter(chosen), shape.experts.normalised
        self.gaps = []
        """[layer][token]: how far the logit of the worst given expert is below that of the router's worst."""

    def __call__(self, output):
        logits, _, own = output
        given = own.new_tensor(next(self._chosen))
        assert (given.sort().values.diff() > 0).all()
        self.gaps.append((logits.gather(1, own).amin(1) - logits.gather(1, given).amin(1)).numpy())
        shares = logits.softmax(-1).gather(1, given)
        return logits, shares / shares.sum(-1, keepdim=True) if self._normalised else shares, given
