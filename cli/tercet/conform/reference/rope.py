"""RoPE and the ways to scale its frequencies."""

import numpy as np
from numpy.typing import NDArray

from tercet.conform.kv import Floats
from tercet_core.shape import LinearScaling, Llama3Scaling, ModelShape, YarnScaling


def rotate(shape: ModelShape, heads: Floats, positions: NDArray[np.int64]) -> Floats:
    """Turns [...][token][dimension] in the protocol's pairs, without scaling. Negative positions undo it."""
    angles = np.outer(positions, _frequencies(shape))
    cos, sin = np.cos(angles), np.sin(angles)
    low, high = np.split(heads, 2, axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(np.float32)


def to_halves(heads: Floats) -> Floats:
    """From pairs that are neighbours to the protocol's: every first member, then every second."""
    return np.concatenate([heads[..., ::2], heads[..., 1::2]], axis=-1)


def to_neighbours(heads: Floats) -> Floats:
    return np.stack(np.split(heads, 2, axis=-1), axis=-1).reshape(heads.shape)


def _frequencies(shape: ModelShape) -> NDArray[np.float64]:
    size = shape.rotary_size
    frequencies: NDArray[np.float64] = np.power(shape.rope_theta, -np.arange(0, size, 2) / size)
    match scaling := shape.rope_scaling:
        case LinearScaling():
            frequencies /= scaling.factor
        case Llama3Scaling():
            turns = scaling.original_context * frequencies / (2 * np.pi)
            band = [scaling.low_freq_factor, scaling.high_freq_factor]
            frequencies *= np.interp(turns, band, [1 / scaling.factor, 1])
        case YarnScaling():
            # The band lies between the pairs that turn this often within the original context.
            periods = scaling.original_context / (
                2 * np.pi * np.array([scaling.beta_fast, scaling.beta_slow])
            )
            low, high = size / 2 * np.log(periods) / np.log(shape.rope_theta)
            if scaling.truncate:
                low, high = np.floor(low), np.ceil(high)
            low, high = max(low, 0), min(high, size - 1)
            stretched = np.clip((np.arange(size // 2) - low) / (high - low or 0.001), 0, 1)
            frequencies *= 1 - stretched + stretched / scaling.factor
    return frequencies
