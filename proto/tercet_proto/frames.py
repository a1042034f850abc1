"""Splits KV pages into frames and reassembles them. The reader returns only whole, verified pages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError
from zlib_ng.zlib_ng import crc32

from tercet_proto.encodings import FORMAT_NAMES, WIRE_FORMATS, Data
from tercet_proto.kv_spec import PageFormat
from tercet_proto.v1 import worker_pb2 as pb

MAX_FRAME_BYTES = 1 << 20

_DATA_TAG = bytes([pb.KvFrame.DATA_FIELD_NUMBER << 3 | 2])
_DATA_FIRST = re.compile(re.escape(_DATA_TAG) + rb"([\x80-\xff]{0,3}[\x00-\x7f])")
"""The field's tag, and its length as a varint."""


class FrameError(ValueError):
    """The sender broke the protocol, or the data was damaged in transit."""


class WirePage(NamedTuple):
    """One KV page in a wire format, with its position in the sequence."""

    number: int
    format: PageFormat
    data: Data
    cached: bool = False


def checksum(key: bytes, data: Data) -> int:
    """The CRC covers the key too, so that intact KV of other tokens, tenants or models fails."""
    return crc32(data, crc32(key))


def serialise_page(page: WirePage, key: bytes) -> Iterator[bytes]:
    """The page as serialised `KvFrame` messages. This copies the data once; protobuf would do so thrice."""
    crc, whole = checksum(key, page.data), memoryview(page.data)
    code = WIRE_FORMATS[page.format]
    for offset in range(0, len(whole), MAX_FRAME_BYTES):
        data = whole[offset : offset + MAX_FRAME_BYTES]
        header = pb.KvFrame(page=page.number, format=code, offset=offset, checksum=crc, cached=page.cached)
        yield b"".join((_DATA_TAG, _varint(len(data)), data, header.SerializeToString()))


def parse_frame(message: Data) -> tuple[pb.KvFrame, Data]:
    """Returns a frame and its data. The data is not copied if it is the message's first field."""
    try:
        if lead := _DATA_FIRST.match(message):
            end = lead.end() + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(lead[1]))
            rest = bytes(message[end:])
            header = pb.KvFrame.FromString(rest)
            # A second `data` field would replace the first. An empty one is found by serialising again.
            if end <= len(message) and not header.data and header.SerializeToString() == rest:
                return header, memoryview(message)[lead.end() : end]
        frame = pb.KvFrame.FromString(bytes(message))
    except DecodeError:
        raise FrameError("a message is not a KvFrame") from None
    return frame, frame.data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


class PageReader:
    """Reassembles the pages of one call, from `first_page` to the page of the last key."""

    def __init__(self, keys: Sequence[bytes], first_page: int, sizes: Mapping[PageFormat, int]) -> None:
        """`sizes` has the bytes of a page in each requested format."""
        self._keys = keys
        self._sizes = sizes
        self._next_page = first_page
        self._parts: list[Data] = []
        self._received = 0
        self._format = pb.KV_FORMAT_UNSPECIFIED

    @property
    def missing(self) -> range:
        """The numbers of the pages that are still to come."""
        return range(self._next_page, len(self._keys))

    @property
    def complete(self) -> bool:
        return not self.missing

    def feed(self, frame: pb.KvFrame, data: Data | None = None) -> WirePage | None:
        """The page that this frame completes, if any. Give `data` if the frame is from `parse_frame`."""
        data = frame.data if data is None else data
        if not data:
            return None
        number_format = self._check_header(frame)
        size = self._sizes[number_format]
        if len(data) > MAX_FRAME_BYTES or self._received + len(data) > size:
            raise FrameError(f"a frame of {len(data)} bytes does not fit page {frame.page}")
        self._parts.append(data)
        self._received += len(data)
        self._format = frame.format
        if self._received < size:
            return None
        whole = b"".join(self._parts) if len(self._parts) > 1 else data
        if checksum(self._keys[frame.page], whole) != frame.checksum:
            raise FrameError(f"page {frame.page} fails its checksum")
        self._parts, self._received = [], 0
        self._next_page += 1
        return WirePage(frame.page, number_format, whole, frame.cached)

    def _check_header(self, frame: pb.KvFrame) -> PageFormat:
        if self.complete:
            raise FrameError("data came after the last page")
        if (frame.page, frame.offset) != (self._next_page, self._received):
            raise FrameError(
                f"expected page {self._next_page} at byte {self._received}, "
                f"got page {frame.page} at byte {frame.offset}"
            )
        name = FORMAT_NAMES.get(frame.format)
        if name not in self._sizes or (self._parts and frame.format != self._format):
            raise FrameError(f"page {frame.page} has an unwanted or changing format ({frame.format})")
        return FORMAT_NAMES[frame.format]
