"""Converts KV values and whole pages between formats, including int8 with its scales, and chooses one."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import KvSpec, NumberFormat, PageFormat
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
_INT8_MAX = 127
_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


def preferences(own: NumberFormat, *, int8: bool = False) -> list[pb.KvFormat.ValueType]:
    """The formats to offer for a worker that holds `own`: that one first, then the lossless f32."""
    names: list[PageFormat] = [own, "f32", "bf16", "f16"]
    if int8:
        names.append("int8")
    return [WIRE_FORMATS[name] for name in dict.fromkeys(names)]


def choose_format(offered: Sequence[int], accepted: Collection[int]) -> PageFormat | None:
    """The format for a sender that offers `offered` to a caller that accepts `accepted`."""
    own = offered[0]
    shared = [code for code in (pb.KV_FORMAT_INT8, own, *accepted) if code in offered and code in accepted]
    return FORMAT_NAMES[pb.KvFormat.ValueType(shared[0])] if shared else None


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


class LayerArrays(NamedTuple):
    """One layer's keys and values, each [KV head][token][dimension]. A latent layer's values are empty."""

    keys: NDArray[np.float32]
    values: NDArray[np.float32]


def split_page(page: NDArray[np.float32], spec: KvSpec) -> list[LayerArrays]:
    """Views of the layers of a page, which is a flat array."""
    return [LayerArrays(*layer) for run in _runs(page, spec) for layer in zip(*run, strict=True)]


def encode_page(page: NDArray[np.float32], target: PageFormat, spec: KvSpec) -> bytes:
    """Encodes a page's numbers, which are in the wire's order.

    In int8, keys have a scale for each dimension, because a few dimensions are far larger than the rest in
    every token. Values vary more by token, so they have a scale for each token.
    """
    if target != "int8":
        return encode(page, target)
    numbers, key_scales, value_scales = np.empty(page.size, np.int8), [], []
    runs = zip(_runs(page.ravel(), spec), _runs(numbers, spec), strict=True)
    for (keys, values), (key_numbers, value_numbers) in runs:
        key_numbers[:], scales = _quantise(keys, axis=-2)
        key_scales.append(scales)
        if values.size:
            value_numbers[:], scales = _quantise(values, axis=-1)
            value_scales.append(scales)
    return numbers.tobytes() + encode(np.concatenate(key_scales + value_scales, axis=None), "bf16")


def decode_page(data: Data, source: PageFormat, spec: KvSpec) -> NDArray[np.float32]:
    """A page's numbers as a flat array."""
    if source != "int8":
        return decode(data, source)
    count = spec.values_per_token * PAGE_TOKENS
    page = np.frombuffer(data, np.int8, count).astype(np.float32)
    scales, runs = decode(data[count:], "bf16"), _runs(page, spec)
    groups = [(keys, keys[:, :, :1]) for keys, _ in runs] + [(values, values[..., :1]) for _, values in runs]
    with np.errstate(invalid="ignore", over="ignore"):
        for part, one_per_scale in groups:
            part *= scales[: one_per_scale.size].reshape(one_per_scale.shape)
            scales = scales[one_per_scale.size :]
    return page


def convert_page(data: Data, source: PageFormat, target: PageFormat, spec: KvSpec) -> Data:
    if source != "int8" and target != "int8":
        return convert(data, source, target)
    return encode_page(decode_page(data, source, spec), target, spec)


def _runs(page: NDArray[Any], spec: KvSpec) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Views of the keys and values of consecutive layers of one size: [layer][KV head][token][dimension]."""
    runs, start = [], 0
    for (heads, key_size, value_size), alike in groupby(spec.by_layer, lambda layer: layer[:3]):
        count, rows = len([*alike]), heads * PAGE_TOKENS
        end = start + count * rows * (key_size + value_size)
        keys, values = np.split(page[start:end].reshape(count, -1), [rows * key_size], axis=1)
        outer = (count, heads, PAGE_TOKENS)
        runs.append((keys.reshape(*outer, key_size), values.reshape(*outer, value_size)))
        start = end
    return runs


def _quantise(values: NDArray[np.float32], axis: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Scales are rounded up to bf16, so nothing is clipped. A group that is not finite gets the scale NaN."""
    with np.errstate(invalid="ignore"):
        exact = np.maximum(np.abs(values).max(axis, keepdims=True) / np.float32(_INT8_MAX), _SMALLEST_SCALE)
        rounded = ((exact.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
        scales = np.where(np.isfinite(exact), rounded, np.float32("nan"))
        return np.rint(values / scales).astype(np.int8), scales
