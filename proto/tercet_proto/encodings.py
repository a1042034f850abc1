"""Converts KV values between number formats."""

import numpy as np
from numpy.typing import NDArray

from tercet_proto.kv_spec import NumberFormat, PageFormat
from tercet_proto.v1 import worker_pb2 as pb

Data = bytes | bytearray | memoryview

WIRE_FORMATS: dict[PageFormat, pb.KvFormat.ValueType] = {
    "bf16": pb.KV_FORMAT_BF16,
    "f16": pb.KV_FORMAT_F16,
    "f32": pb.KV_FORMAT_F32,
    "int8": pb.KV_FORMAT_INT8,
}
FORMAT_NAMES = {code: name for name, code in WIRE_FORMATS.items()}

_F16_MAX = float(np.finfo(np.float16).max)


def preferences(own: NumberFormat, *, int8: bool = False) -> list[pb.KvFormat.ValueType]:
    """The formats to offer for a worker that holds `own`: that one first, then the lossless f32."""
    names: list[PageFormat] = [own, "f32", "bf16", "f16"]
    if int8:
        names.append("int8")
    return [WIRE_FORMATS[name] for name in dict.fromkeys(names)]


def decode(data: Data, source: NumberFormat) -> NDArray[np.float32]:
    if source == "bf16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, "<f2" if source == "f16" else "<f4").astype(np.float32)


def encode(values: NDArray[np.float32], target: NumberFormat) -> bytes:
    """Rounds to the nearest value, ties to even. In f16, values out of range are clamped."""
    if target == "f32":
        return values.astype("<f4").tobytes()
    if target == "f16":
        return values.clip(-_F16_MAX, _F16_MAX).astype("<f2").tobytes()
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype("<u2").tobytes()


def convert(data: Data, source: NumberFormat, target: NumberFormat) -> Data:
    return data if source == target else encode(decode(data, source), target)
