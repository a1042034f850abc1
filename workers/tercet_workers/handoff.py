"""Decode's side of a handoff: call prefill, and write the pages that it streams into reserved ones.

A page is verified, written and recorded with no `await` in between. So once the task is cancelled, nothing
more is written, and the reserved pages can be given to another sequence at once.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable

import grpc

from tercet_core.metrics.worker import HandoffFailure
from tercet_proto.encodings import FORMAT_NAMES, Data
from tercet_proto.frames import FrameError, Page, PageReader, parse_frame
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.pages import PageShape, convert_page
from tercet_proto.transport import SERVICE, SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers import bulk
from tercet_workers.engine import Engine
from tercet_workers.peers import Peers
from tercet_workers.sequence import Sequence

log = logging.getLogger(__name__)


async def pull_pages(
    engine: Engine, peers: Peers, start: pb.Start, sequence: Sequence, arrived: Callable[[Page], None]
) -> bool:
    """Whether every page came. Those that did are kept either way, and failures are counted here."""
    began = time.monotonic()
    cause: HandoffFailure
    try:
        with peers.channel(start.prefill) as channel:
            await _receive(engine, peers, channel, start, sequence, arrived)
    except grpc.aio.AioRpcError as error:
        cause = "unavailable" if error.code() == grpc.StatusCode.UNAVAILABLE else "refused"
        detail = f"{error.code().name}: {error.details()}"
    except TimeoutError:
        cause, detail = "silent", f"nothing came for {SILENCE_SECONDS:.0f} s"
    except FrameError as error:
        cause, detail = "corrupt", str(error)
    except Exception as error:
        # Such as a back end that cannot import. The sequence must not be left waiting.
        cause, detail = "internal", repr(error)
    else:
        engine.metrics.handoff_seconds.observe(time.monotonic() - began)
        return True
    engine.metrics.handoff_failures[cause].inc()
    log.warning("handoff from %s failed, so the rest is computed here: %s", start.prefill.address, detail)
    return False


async def _receive(
    engine: Engine,
    peers: Peers,
    channel: grpc.aio.Channel,
    start: pb.Start,
    sequence: Sequence,
    arrived: Callable[[Page], None],
) -> None:
    model = engine.model
    request = pb.PrefillRequest(
        instance=start.prefill.instance,
        fingerprint=model.info.fingerprint,
        tenant=start.tenant,
        tokens=sequence.tokens[: sequence.reusable_pages * PAGE_TOKENS],
        first_page=sequence.computed // PAGE_TOKENS,
        formats=model.info.kv_formats,
        bulk=peers.bulk_may_work(start.prefill),
    )
    shape = PageShape.of(model.info)
    sizes = {FORMAT_NAMES[code]: shape.size(FORMAT_NAMES[code]) for code in request.formats}
    reader = PageReader(sequence.keys(sequence.reusable_pages), request.first_page, sizes)
    call = _Call(channel, request)
    try:
        frame, sent = await call.read()
        offered = request.bulk and frame.HasField("bulk_offer")
        if offered and not await call.take(start.prefill.address, frame.bulk_offer):
            log.warning("no bulk connection to %s, so its pages come by gRPC", start.prefill.address)
            peers.bulk_failed(start.prefill)
        while True:
            if page := reader.feed(frame, sent):
                data = convert_page(page.data, page.format, model.backend.kv_format, shape)
                model.backend.import_page(sequence.pages[page.number], data)
                engine.page_arrived(sequence)
                engine.metrics.handoff_bytes.inc(len(page.data))
                arrived(page)
            if reader.complete:
                return
            frame, sent = await call.read()
    finally:
        call.close()


class _Call:
    """One Prefill call's frames, whichever way they come."""

    def __init__(self, channel: grpc.aio.Channel, request: pb.PrefillRequest) -> None:
        prefill: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/Prefill")
        self._call = prefill(request.SerializeToString())
        self._bulk: socket.socket | None = None

    async def take(self, address: str, offer: pb.BulkOffer) -> bool:
        """Whether the frames will come on a bulk connection. Prefill decides, so the two ends agree."""
        self._bulk = await bulk.connect(address, offer)
        async with asyncio.timeout(SILENCE_SECONDS):
            answer, _ = await self._read_call()
        if not answer.bulk_taken:
            self._close_bulk()
        return self._bulk is not None

    async def read(self) -> tuple[pb.KvFrame, Data]:
        async with asyncio.timeout(SILENCE_SECONDS):
            if self._bulk and (message := await bulk.receive(self._bulk)) is not None:
                return parse_frame(message)
            self._close_bulk()
            return await self._read_call()

    def close(self) -> None:
        self._call.cancel()
        self._close_bulk()

    async def _read_call(self) -> tuple[pb.KvFrame, Data]:
        message = await self._call.read()
        if not isinstance(message, bytes):
            raise FrameError("the call ended before the last page")
        return parse_frame(message)

    def _close_bulk(self) -> None:
        if self._bulk:
            self._bulk.close()
            self._bulk = None
