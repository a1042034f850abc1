"""Answers a peer's Fetch with the pages that some tier here has. It computes and reserves nothing."""

from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.bulk import BulkListener, WriteFrame
from tercet_workers.kv_transfer.sender import PageSender
from tercet_workers.service.messages import agreed_format, requested_keys


async def answer_fetch(
    request: pb.PrefillRequest, engines: list[Engine], write: WriteFrame, listener: BulkListener
) -> None:
    """`engines` are those with the request's fingerprint."""
    keys, first = requested_keys(request, engines[0].model.info), request.first_page
    engine = next((it for it in engines if keys[first] in it.cache), engines[0])
    page_format, cache = agreed_format(request, engine.model.info), engine.cache
    async with listener.offer(write, wanted=listener.is_wanted(request) and keys[first] in cache) as chosen:
        with cache.hot.transfer():
            await PageSender(cache, chosen, page_format, keys, first).send_cached()
