"""Makes Prefill and Fetch calls, and converts between KV arrays and frames."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import grpc
import numpy as np

from tercet.conform.errors import require
from tercet.conform.reference import Floats
from tercet.conform.session import enum_name, new_tenant
from tercet.conform.worker import PAGED_TOKENS, PAGES, WorkerUnderTest
from tercet_proto.encodings import FORMAT_NAMES, WIRE_FORMATS
from tercet_proto.frames import MAX_FRAME_BYTES, checksum
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import KvSpec, PageFormat
from tercet_proto.pages import decode_page, encode_page
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

KV_TOLERANCE = 0.15
"""The relative error allowed in any layer of a page."""


class ReceivedPage(NamedTuple):
    """One page, assembled from its frames."""

    format: PageFormat
    data: bytes
    frames: list[pb.KvFrame]


def prefill_call(
    worker: WorkerUnderTest, *, fetch: bool = False, **fields: Any
) -> grpc.aio.UnaryStreamCall[pb.PrefillRequest, pb.KvFrame]:
    defaults: dict[str, Any] = {
        "instance": worker.info.instance,
        "fingerprint": worker.model.fingerprint,
        "tenant": new_tenant(),
        "tokens": worker.prompt[:PAGED_TOKENS],
        "formats": worker.model.kv_formats[:1],
    }
    stub = WorkerStub(worker.channel)
    return (stub.Fetch if fetch else stub.Prefill)(pb.PrefillRequest(**(defaults | fields)))


async def prefill_status(worker: WorkerUnderTest, **fields: Any) -> str:
    """The status code's name, or "pages" as soon as any page data arrives."""
    call = prefill_call(worker, **fields)
    try:
        async for frame in call:
            if frame.data:
                return "pages"
    except grpc.aio.AioRpcError as error:
        return error.code().name
    finally:
        call.cancel()
    return "OK"


async def require_statuses(
    worker: WorkerUnderTest, cases: Iterable[tuple[str, dict[str, Any], str]], *, fetch: bool = False
) -> None:
    """Each case is its name, the request's fields, and the status that it must get."""
    wrong = [
        f"{case} gave {status}, not {right}"
        for case, fields, right in cases
        if (status := await prefill_status(worker, fetch=fetch, **fields)) != right
    ]
    require(not wrong, "; ".join(wrong))


async def request_pages(worker: WorkerUnderTest, **fields: Any) -> list[ReceivedPage]:
    sent = [frame async for frame in prefill_call(worker, **fields)]
    count = len(fields.get("tokens", worker.prompt)) // PAGE_TOKENS
    return assemble_pages(worker, sent, range(fields.get("first_page", 0), count))


def assemble_pages(
    worker: WorkerUnderTest, sent: Iterable[pb.KvFrame], expected: range
) -> list[ReceivedPage]:
    parts = (frame for frame in sent if frame.data)
    pages = [list(group) for _, group in groupby(parts, lambda frame: frame.page)]
    numbers, wanted = [page[0].page for page in pages], list(expected)
    require(numbers == wanted, f"the pages {numbers} came, not {wanted}")
    return [_assemble(page, KvSpec.of(worker.model)) for page in pages]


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
    return ReceivedPage(name, bytes(data), parts)


def decode_pages(worker: WorkerUnderTest, pages: list[ReceivedPage]) -> Floats:
    spec = KvSpec.of(worker.model)
    return np.concatenate([decode_page(page.data, page.format, spec) for page in pages], axis=3)


def relative_errors(kv: Floats, expected: Floats) -> Floats:
    """The relative RMS error of each [layer][key, value][KV head]."""
    with np.errstate(all="ignore"):
        ratios = np.square(kv - expected).sum((3, 4)) / (np.square(expected).sum((3, 4)) + 1e-30)
    errors: Floats = np.nan_to_num(np.sqrt(ratios), nan=np.inf, posinf=np.inf)
    return errors


def encode_frames(
    worker: WorkerUnderTest, tenant: str, prompt: Sequence[int], kv: Floats, page_format: PageFormat
) -> list[list[pb.KvFrame]]:
    """Each page's frames. A page is split into several, at odd offsets that fall within a number."""
    keys = worker.page_keys(tenant, prompt)
    pages = []
    for number, (key, page) in enumerate(zip(keys, np.split(kv, PAGES, axis=3), strict=True)):
        data = encode_page(page, page_format)
        step = min(len(data) // 3 | 1, MAX_FRAME_BYTES - 1)
        code, crc = WIRE_FORMATS[page_format], checksum(key, data)
        frame = partial(pb.KvFrame, page=number, format=code, checksum=crc)
        pages.append([frame(offset=at, data=data[at : at + step]) for at in range(0, len(data), step)])
    return pages
