"""Answers a peer's Fetch with the pages that some tier here has. It computes and reserves nothing."""

from contextlib import aclosing

from tercet_proto.encodings import convert_page
from tercet_proto.frames import WirePage, serialise_page
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_transfer.bulk import BulkListener, WriteFrame
from tercet_workers.service.messages import agreed_format, requested_keys


async def answer_fetch(
    request: pb.PrefillRequest, engines: list[Engine], write: WriteFrame, listener: BulkListener
) -> None:
    """`engines` are those with the request's fingerprint."""
    keys = requested_keys(request, engines[0].model.info)[request.first_page :]
    engine = next((it for it in engines if keys[0] in it.cache), engines[0])
    page_format, cache = agreed_format(request, engine.model.info), engine.cache
    numbers = {key: number for number, key in enumerate(keys, request.first_page)}

    def frames_of(key: bytes, page: StoredPage) -> list[bytes]:
        data = convert_page(page.data, page.format, page_format, cache.hot.spec)
        return [*serialise_page(WirePage(numbers[key], page_format, data, cached=True), key)]

    bulk = listener.is_wanted(request) and keys[0] in cache
    async with listener.offer(write, wanted=bulk) as chosen, aclosing(cache.read(keys, frames_of)) as pages:
        async for frames in pages:
            for frame in frames:
                await chosen(frame)
