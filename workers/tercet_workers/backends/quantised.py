"""Widens the matrices of a quantised checkpoint as they are read. Back ends hold them like any others."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tercet_core.errors import UnsupportedModelError
from tercet_core.shape import Fp8Weights, ModelShape
from tercet_workers.backends.tensors import CheckpointTensor

_MX_BLOCK = 32


def _minifloats(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each code of a small floating-point format that has no infinities."""
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    values = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    return np.concatenate([values, -values]).astype(np.float32)


_E2M1, _E4M3 = _minifloats(2, 1), _minifloats(4, 3)
_E4M3[[0x7F, 0xFF]] = np.nan
_E2M1_PAIRS = np.stack([_E2M1[np.arange(256) & 15], _E2M1[np.arange(256) >> 4]], axis=1)


def widen(tensors: dict[str, CheckpointTensor], shape: ModelShape) -> dict[str, CheckpointTensor]:
    """Replace each quantised tensor and its scales by one tensor, under the name that it has unquantised."""
    widened = dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(shape.quantisation, Fp8Weights) and tensor.dtype == "F8_E4M3":
            scales = _take_scales(widened, f"{name}_scale_inv", tensor)
            widened[name] = _fp8(tensor, scales, shape.quantisation)
        elif shape.quantisation == "mxfp4" and (stem := name.removesuffix("_blocks")) not in tensors:
            widened[stem] = _Mxfp4Experts.of(
                widened.pop(name), _take_scales(widened, f"{stem}_scales", tensor)
            )
    return widened


def _take_scales(tensors: dict[str, CheckpointTensor], name: str, of: CheckpointTensor) -> CheckpointTensor:
    if name not in tensors:
        raise UnsupportedModelError(f"the checkpoint lacks the tensor {name}, which scales {of.name}")
    return tensors.pop(name)


def _fp8(codes: CheckpointTensor, scales: CheckpointTensor, block: Fp8Weights) -> CheckpointTensor:
    if len(codes.shape) != 2:
        raise UnsupportedModelError(f"the tensor {codes.name} in {codes.path} is FP8, but is not one matrix")
    rows, columns = codes.shape
    scales.checked((math.ceil(rows / block.rows), math.ceil(columns / block.columns)))

    def compute() -> NDArray[np.float32]:
        by_row = scales.floats()[np.arange(rows) // block.rows]
        values: NDArray[np.float32] = _E4M3[codes.stored()] * by_row[:, np.arange(columns) // block.columns]
        return values

    return codes.computed(codes.shape, compute)


@dataclass(frozen=True)
class _Mxfp4Experts(CheckpointTensor):
    """gpt-oss's [expert][input][output], of which only one expert's `part` can be read.

    The file has [expert][output][block][byte], with two numbers in a byte and a power of two for each block.
    """

    codes: CheckpointTensor
    scales: CheckpointTensor

    @classmethod
    def of(cls, codes: CheckpointTensor, scales: CheckpointTensor) -> Self:
        experts, outputs, blocks, *_ = *codes.shape, 0, 0, 0
        codes.checked((experts, outputs, blocks, _MX_BLOCK // 2), dtypes=("U8",))
        scales.checked((experts, outputs, blocks), dtypes=("U8",))
        shape = experts, blocks * _MX_BLOCK, outputs
        return cls(codes.name, codes.path, codes.offset, "F32", shape, codes, scales)

    def part(self, index: int, shape: tuple[int, ...]) -> CheckpointTensor:
        def compute() -> NDArray[np.float32]:
            codes, scales = (it.part(index, it.shape[1:]).stored() for it in (self.codes, self.scales))
            blocks = _E2M1_PAIRS[codes].reshape(*scales.shape, _MX_BLOCK)
            values: NDArray[np.float32] = np.ldexp(blocks, scales[..., None].astype(np.int32) - 127)
            return values.reshape(len(values), -1).T

        return self.computed(shape, compute)
