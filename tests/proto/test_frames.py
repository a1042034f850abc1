import random
import zlib
from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tercet_proto.frames import MAX_FRAME_BYTES, FrameError, PageReader, WirePage, parse_frame, serialise_page
from tercet_proto.v1 import worker_pb2 as pb

KEYS = [bytes([number]) * 32 for number in range(3)]


def split_page(page, key):
    return map(pb.KvFrame.FromString, serialise_page(page, key))


def transfer(size):
    pages = [
        WirePage(number, "bf16", random.Random(number).randbytes(size), number == 1) for number in (1, 2)
    ]
    return pages, [frame for page in pages for frame in split_page(page, KEYS[page.number])]


@pytest.mark.parametrize("size", [2, MAX_FRAME_BYTES, MAX_FRAME_BYTES + 2, 5 * MAX_FRAME_BYTES])
def test_pages_of_any_size_travel_in_bounded_frames(size):
    pages, frames = transfer(size)
    reader = PageReader(KEYS, 1, {"bf16": size})
    read = [reader.feed(one) for frame in frames for one in (pb.KvFrame(), frame)]
    assert [page for page in read if page] == pages
    assert reader.complete
    assert max(len(frame.data) for frame in frames) <= MAX_FRAME_BYTES
    with pytest.raises(FrameError, match="after the last page"):
        reader.feed(frames[-1])


def test_the_checksum_is_that_of_zlib():
    (page, _), (frame, _) = transfer(100_001)
    assert frame.checksum == zlib.crc32(KEYS[1] + page.data)


FIELDS = st.one_of(
    st.builds(pb.KvFrame, data=st.binary(max_size=300)).map(pb.KvFrame.SerializeToString),
    st.builds(pb.KvFrame, page=st.integers(0, 999), cached=st.booleans()).map(pb.KvFrame.SerializeToString),
    st.sampled_from([b"\x22\x00", b"\x22\x81\x00a", b"\x22"]),
    st.binary(max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(FIELDS, max_size=4).map(b"".join))
@example(b"\x22\x01a\x22\x00")
@example(b"\x22\x01a\x10\xff\xff\xff\xff\x0f\x22\x00\x22\x80\x00")  # As long as it is when serialised again.
def test_any_message_is_parsed_as_protobuf_parses_it(message):
    try:
        expected = pb.KvFrame.FromString(message)
    except DecodeError:
        with pytest.raises(FrameError):
            parse_frame(message)
    else:
        frame, data = parse_frame(message)
        frame.data = bytes(data)
        assert frame == expected


def test_intact_kv_of_another_key_is_refused():
    _, frames = transfer(64)
    with pytest.raises(FrameError, match="checksum"):
        PageReader(KEYS[::-1], 2, {"bf16": 64}).feed(frames[1])


def test_a_format_that_was_not_asked_for_is_refused():
    (frame,) = split_page(WirePage(2, "int8", bytes(64)), KEYS[2])
    with pytest.raises(FrameError, match="unwanted"):
        PageReader(KEYS, 2, {"bf16": 64}).feed(frame)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 1),
            st.one_of(
                st.fixed_dictionaries({}),
                st.dictionaries(st.sampled_from(["page", "offset", "checksum"]), st.integers(0, 2**32 - 1)),
                st.fixed_dictionaries({"format": st.sampled_from([0, pb.KV_FORMAT_F32, 99])}),
                st.fixed_dictionaries({"data": st.binary(max_size=80)}),
            ),
        ),
        max_size=4,
    )
)
def test_whatever_is_sent_only_the_true_pages_come_out_and_in_order(sent):
    pages, frames = transfer(64)
    reader, read = PageReader(KEYS, 1, {"bf16": 64, "f32": 128}), []
    with suppress(FrameError):
        for number, changes in sent:
            fields = {field.name: value for field, value in frames[number].ListFields()}
            read += filter(None, [reader.feed(pb.KvFrame(**(fields | changes)))])
    assert read == pages[: len(read)]
