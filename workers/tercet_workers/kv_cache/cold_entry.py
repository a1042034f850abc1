"""The file format of one cold page. docs/operate/kv-cache.md describes it, and later releases must read it.

Each layer has its own checksum, because a context that overflows the hot tier is read a layer at a time.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tercet_core.runtime.metrics.worker import Miss
from tercet_proto.encodings import WIRE_FORMATS, Data
from tercet_proto.kv_spec import VALUE_BYTES, KvSpec, NumberFormat

_MAGIC = b"TERCETKV"
_VERSION = 1
_HEAD = struct.Struct("<8sHHIQ32s")
"""The magic, the version, the number format, the layers, each one's bytes (0 if they differ), and the key."""
_SUM = struct.Struct("<I")
_FORMATS: dict[int, NumberFormat] = {WIRE_FORMATS[name]: name for name in VALUE_BYTES}


class StoredPage(NamedTuple):
    """A page in the wire layout, or some of its layers."""

    format: NumberFormat
    spec: KvSpec
    data: Data

    def layer(self, number: int) -> memoryview:
        return memoryview(self.data)[self.spec.byte_range(range(number, number + 1), self.format)]


class ColdMissError(Exception):
    """A cold entry is missing, damaged, or holds some other page."""

    def __init__(self, cause: Miss) -> None:
        super().__init__(cause)
        self.cause = cause


def header(key: bytes, page: StoredPage) -> bytes:
    """The bytes that precede the page's data in its entry."""
    head = _head(key, page.format, page.spec)
    return head + _sums(head, page)


def parse(read: Callable[[int, int], bytes], key: bytes, shape: KvSpec, layers: range) -> StoredPage:
    """Read and verify some layers with `read(size, offset)`. No size is taken from the entry itself."""
    start = read(header_bytes := _HEAD.size + shape.layers * _SUM.size, 0)
    if len(start) < _HEAD.size:
        raise ColdMissError("damaged")
    head, number_format = start[: _HEAD.size], _FORMATS.get(_HEAD.unpack_from(start)[2])
    if number_format is None:
        raise ColdMissError("foreign")
    if head != _head(key, number_format, shape):
        raise ColdMissError("foreign")
    place = shape.byte_range(layers, number_format)
    size = place.stop - place.start
    part = StoredPage(number_format, shape.part(layers), read(size, header_bytes + place.start))
    sums = start[_HEAD.size :][layers.start * _SUM.size : layers.stop * _SUM.size]
    if len(part.data) != size or _sums(head, part) != sums:
        raise ColdMissError("damaged")
    return part


def _head(key: bytes, number_format: NumberFormat, spec: KvSpec) -> bytes:
    layer_bytes = spec.page_bytes(number_format) // spec.layers if spec.has_equal_layers else 0
    return _HEAD.pack(_MAGIC, _VERSION, WIRE_FORMATS[number_format], spec.layers, layer_bytes, key)


def _sums(head: bytes, part: StoredPage) -> bytes:
    seed = crc32(head)
    return b"".join(_SUM.pack(crc32(part.layer(number), seed)) for number in range(part.spec.layers))
