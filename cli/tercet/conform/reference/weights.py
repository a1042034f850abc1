"""A layer's weights, and the operations that all of the reference uses."""

from collections.abc import Mapping

import numpy as np

from tercet.conform.kv import Floats
from tercet_workers.backends.tensors import CheckpointTensor


class Weights:
    """The tensors of a layer, or of one expert. Each is read when it is used, so little memory is needed."""

    def __init__(self, tensors: Mapping[str, CheckpointTensor], epsilon: float) -> None:
        """A module's bias is named `MODULE.bias`."""
        self._tensors, self._epsilon = tensors, epsilon

    def __getitem__(self, module: str) -> Floats:
        return self._tensors[module].floats()

    def linear(self, module: str, inputs: Floats) -> Floats:
        outputs = inputs @ self[module].T
        return outputs + self[f"{module}.bias"] if f"{module}.bias" in self._tensors else outputs

    def norm(self, module: str, inputs: Floats, epsilon: float | None = None) -> Floats:
        size: Floats = np.sqrt(np.square(inputs).mean(-1, keepdims=True) + (epsilon or self._epsilon))
        return inputs / size * self[module]


def log_softmax(scores: Floats) -> Floats:
    shifted = scores - scores.max(-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def sigmoid(values: Floats) -> Floats:
    result: Floats = (1 + np.tanh(values / 2)) / 2
    return result
