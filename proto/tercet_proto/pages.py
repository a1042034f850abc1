"""Encodes whole KV pages in each wire format, including int8 with its scales, and chooses a format."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from tercet_proto.encodings import FORMAT_NAMES, Data, convert, decode, encode
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import KvSpec, PageFormat
from tercet_proto.v1 import worker_pb2 as pb

_INT8_MAX = 127
_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


def choose_format(offered: Sequence[int], accepted: Collection[int]) -> PageFormat | None:
    """The format for a sender that offers `offered` to a caller that accepts `accepted`."""
    own = offered[0]
    shared = [code for code in (pb.KV_FORMAT_INT8, own, *accepted) if code in offered and code in accepted]
    return FORMAT_NAMES[pb.KvFormat.ValueType(shared[0])] if shared else None


def encode_page(page: NDArray[np.float32], target: PageFormat) -> bytes:
    """Encodes a page of [layer][key, value][KV head][token][dimension].

    In int8, keys have a scale for each dimension, because a few dimensions are far larger than the rest in
    every token. Values vary more by token, so they have a scale for each token.
    """
    if target != "int8":
        return encode(page, target)
    numbers = np.empty(page.shape, np.int8)
    numbers[:, 0], key_scales = _quantise(page[:, 0], axis=-2)
    numbers[:, 1], value_scales = _quantise(page[:, 1], axis=-1)
    return numbers.tobytes() + encode(key_scales, "bf16") + encode(value_scales, "bf16")


def decode_page(data: Data, source: PageFormat, spec: KvSpec) -> NDArray[np.float32]:
    if source != "int8":
        return decode(data, source).reshape(spec.dimensions)
    count, heads = math.prod(spec.dimensions), (spec.layers, spec.kv_heads)
    page = np.frombuffer(data, np.int8, count).reshape(spec.dimensions).astype(np.float32)
    key_scales, value_scales = np.split(decode(data[count:], "bf16"), [math.prod(heads) * spec.head_size])
    with np.errstate(invalid="ignore", over="ignore"):
        page[:, 0] *= key_scales.reshape(*heads, 1, spec.head_size)
        page[:, 1] *= value_scales.reshape(*heads, PAGE_TOKENS, 1)
    return page


def convert_page(data: Data, source: PageFormat, target: PageFormat, spec: KvSpec) -> Data:
    if source != "int8" and target != "int8":
        return convert(data, source, target)
    return encode_page(decode_page(data, source, spec), target)


def _quantise(values: NDArray[np.float32], axis: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Scales are rounded up to bf16, so nothing is clipped. A group that is not finite gets the scale NaN."""
    with np.errstate(invalid="ignore"):
        exact = np.maximum(np.abs(values).max(axis, keepdims=True) / np.float32(_INT8_MAX), _SMALLEST_SCALE)
        rounded = ((exact.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
        scales = np.where(np.isfinite(exact), rounded, np.float32("nan"))
        return np.rint(values / scales).astype(np.int8), scales
