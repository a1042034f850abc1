"""Converts between KV arrays and the frames that carry their pages."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from tercet.conform.errors import require
from tercet.conform.kv import Floats, Kv
from tercet.conform.session import enum_name
from tercet_proto.encodings import FORMAT_NAMES, WIRE_FORMATS, decode_page, encode_page
from tercet_proto.frames import MAX_FRAME_BYTES, checksum
from tercet_proto.kv_spec import KvSpec, PageFormat
from tercet_proto.v1 import worker_pb2 as pb


class ReceivedPage(NamedTuple):
    """One page, assembled from its frames."""

    format: PageFormat
    data: bytes
    frames: list[pb.KvFrame]
    spec: KvSpec
    numbers: Floats


def assemble_pages(spec: KvSpec, sent: Iterable[pb.KvFrame], expected: range) -> list[ReceivedPage]:
    parts = (frame for frame in sent if frame.data)
    pages = [list(group) for _, group in groupby(parts, lambda frame: frame.page)]
    numbers, wanted = [page[0].page for page in pages], list(expected)
    require(numbers == wanted, f"the pages {numbers} came, not {wanted}")
    return [_assemble(page, spec) for page in pages]


def _assemble(parts: list[pb.KvFrame], spec: KvSpec) -> ReceivedPage:
    first, data = parts[0], bytearray()
    require(first.format in FORMAT_NAMES, f"a page's format is {enum_name(pb.KvFormat, first.format)}")
    for frame in parts:
        require(frame.format == first.format, f"the format changes within page {first.page}")
        require(frame.offset == len(data), f"a frame has the offset {frame.offset}, not {len(data)}")
        require(len(frame.data) <= MAX_FRAME_BYTES, f"a frame has {len(frame.data)} bytes")
        data += frame.data
    name = FORMAT_NAMES[first.format]
    size = spec.page_bytes(name)
    require(len(data) == size, f"a page in {name} has {len(data)} bytes, not {size}")
    return ReceivedPage(name, bytes(data), parts, spec, decode_page(bytes(data), name, spec))


def joined_kv(pages: Sequence[ReceivedPage]) -> Kv:
    return Kv.of_pages(pages[0].spec, (page.numbers for page in pages))


def encode_frames(keys: Sequence[bytes], kv: Kv, page_format: PageFormat) -> list[list[pb.KvFrame]]:
    """Each page's frames. A page is split into several, at odd offsets that fall within a number."""
    pages = []
    for number, (key, page) in enumerate(zip(keys, kv.pages(), strict=True)):
        data = encode_page(page.flat(), page_format, kv.spec)
        step = min(len(data) // 3 | 1, MAX_FRAME_BYTES - 1)
        code, crc = WIRE_FORMATS[page_format], checksum(key, data)
        frame = partial(pb.KvFrame, page=number, format=code, checksum=crc)
        pages.append([frame(offset=at, data=data[at : at + step]) for at in range(0, len(data), step)])
    return pages
