"""Answers a peer's Fetch with the pages that some tier here has. It computes and reserves nothing."""

from contextlib import aclosing

from tercet_proto.encodings import convert_page
from tercet_proto.frames import WirePage, serialise_page
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.bulk import BulkListener, WriteFrame
from tercet_workers.service.messages import agreed_format, requested_keys


async def answer_fetch(
    request: pb.PrefillRequest, engines: list[Engine], write: WriteFrame, listener: BulkListener
) -> None:
    """`engines` are those with the request's fingerprint."""
    keys = requested_keys(request, engines[0].model.info)[request.first_page :]
    engine = next((it for it in engines if keys[0] in it.cache), engines[0])
    page_format, cache, sent = agreed_format(request, engine.model.info), engine.cache, 0
    bulk = listener.is_wanted(request) and keys[0] in cache
    async with listener.offer(write, wanted=bulk) as chosen, aclosing(cache.read(keys)) as pages:
        async for page in pages:
            if page is None:
                return
            data = convert_page(page.data, page.format, page_format, cache.hot.spec)
            for frame in serialise_page(
                WirePage(request.first_page + sent, page_format, data, True), keys[sent]
            ):
                await chosen(frame)
            sent += 1
