"""The calls that bring pages from another worker: Prefill, which computes them, and Fetch, which does not."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import grpc

from tercet_core.runtime.metrics.cache import FetchOutcome
from tercet_core.runtime.metrics.worker import HandoffFailure
from tercet_core.runtime.tracing import current_trace
from tercet_proto.encodings import FORMAT_NAMES, Data
from tercet_proto.frames import FrameError, PageReader, WirePage, parse_frame
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.transport import SERVICE, SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer import bulk
from tercet_workers.kv_transfer.cipher import KEY_BYTES, FrameCipher
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

_FETCH_GRACE_SECONDS = 0.5
"""A fetch is given up when it has taken this much longer than computing would."""

OnPage = Callable[[WirePage], Awaitable[None]]


class KvPullRequest(NamedTuple):
    """Who wants pages: those from the sequence's first that is not filled."""

    engine: Engine
    peers: PeerChannels
    sequence: Sequence
    tenant: str

    def request(self, peer: pb.Peer, pages: int) -> pb.PrefillRequest:
        model, trace = self.engine.model.info, current_trace.get()
        wants_bulk = self.peers.bulk_may_work(peer)
        return pb.PrefillRequest(
            instance=peer.instance,
            fingerprint=model.fingerprint,
            tenant=self.tenant,
            tokens=self.sequence.tokens[: pages * PAGE_TOKENS],
            first_page=self.sequence.computed // PAGE_TOKENS,
            formats=model.kv_formats,
            bulk=wants_bulk and not self.peers.encrypts,
            encrypted_bulk=wants_bulk and self.peers.encrypts,
            trace=pb.Trace(request_id=trace.request_id, parent=trace.parent),
        )


class _StreamEndedError(FrameError):
    pass


async def pull_pages(order: KvPullRequest, prefill: pb.Peer, source: pb.Source | None, take: OnPage) -> bool:
    """Whether every page came. Those that did are kept either way, and failures are counted here."""
    began, metrics = time.monotonic(), order.engine.metrics
    request = order.request(prefill, order.sequence.reusable_pages)
    request.MergeFrom(pb.PrefillRequest(flex=order.sequence.preemptible, source=source))

    async def count_and_take(page: WirePage) -> None:
        await take(page)
        metrics.handoff_bytes.inc(len(page.data))

    cause: HandoffFailure
    try:
        await _receive(order, prefill, "Prefill", request, count_and_take)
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
        metrics.handoff_seconds.observe(time.monotonic() - began)
        current_trace.get().span("handoff", began, peer=prefill.address, outcome="ok")
        return True
    metrics.handoff_failures[cause].inc()
    current_trace.get().span("handoff", began, peer=prefill.address, outcome=cause)
    log.warning("handoff from %s failed, so the rest is computed here: %s", prefill.address, detail)
    return False


async def fetch_pages(order: KvPullRequest, peer: pb.Peer, take: OnPage) -> None:
    """The sequence's `source_pages`, if that peer has lately been quicker than computing them would be."""
    engine, peers, sequence, _ = order
    metrics, start, began = engine.cache.store.metrics, sequence.computed, time.monotonic()
    pages = min(sequence.source_pages, sequence.reusable_pages)
    count, page_bytes = (
        pages - start // PAGE_TOKENS,
        engine.cache.shape.page_bytes(engine.model.backend.kv_format),
    )
    computing = engine.budget.prompt_seconds(start, count * PAGE_TOKENS)
    if peers.fetch_seconds(peer, count * page_bytes) > computing:
        metrics.fetches["too_slow"].inc()
        return
    outcome: FetchOutcome = "complete"
    try:
        async with asyncio.timeout(computing + _FETCH_GRACE_SECONDS):
            await _receive(order, peer, "Fetch", order.request(peer, pages), take)
    except _StreamEndedError:
        outcome = "partial"
    except Exception as error:
        outcome = "failed"
        detail = error.details() if isinstance(error, grpc.aio.AioRpcError) else repr(error)
        log.warning("fetch from %s failed, so the rest is computed here: %s", peer.address, detail)
    came = (sequence.computed - start) // PAGE_TOKENS
    metrics.fetches[outcome].inc()
    current_trace.get().span("fetch", began, peer=peer.address, pages=came, result=outcome)
    metrics.read["peer"].inc(came)
    if outcome != "partial":
        peers.fetched(peer, came * page_bytes, time.monotonic() - began)


async def _receive(
    order: KvPullRequest, peer: pb.Peer, method: str, request: pb.PrefillRequest, take: OnPage
) -> None:
    shape, peers = order.engine.cache.shape, order.peers
    sizes = {FORMAT_NAMES[code]: shape.page_bytes(FORMAT_NAMES[code]) for code in request.formats}
    reader = PageReader(order.sequence.keys(len(request.tokens) // PAGE_TOKENS), request.first_page, sizes)
    with peers.channel(peer) as channel:
        call = _FrameStream(channel, method, request)
        try:
            frame, sent = await call.read()
            offered = (request.bulk or request.encrypted_bulk) and frame.HasField("bulk_offer")
            if offered and not await call.take(peer.address, frame.bulk_offer):
                log.warning("no bulk connection to %s, so its pages come by gRPC", peer.address)
                peers.bulk_failed(peer)
            while True:
                if page := reader.feed(frame, sent):
                    await take(page)
                if reader.complete:
                    return
                frame, sent = await call.read()
        finally:
            call.close()


class _FrameStream:
    """One call's frames, whichever way they come."""

    def __init__(self, channel: grpc.aio.Channel, method: str, request: pb.PrefillRequest) -> None:
        call: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/{method}")
        self._call = call(request.SerializeToString())
        self._bulk: socket.socket | None = None
        self._encrypted = request.encrypted_bulk
        self._cipher: FrameCipher | None = None

    async def take(self, address: str, offer: pb.BulkOffer) -> bool:
        """Whether the frames will come on a bulk connection. The callee decides, so the two ends agree."""
        if self._encrypted:
            if len(offer.key) != KEY_BYTES:
                raise FrameError("a bulk offer has a bad key, or none")
            self._cipher = FrameCipher(offer.key)
        self._bulk = await bulk.connect(address, offer)
        async with asyncio.timeout(SILENCE_SECONDS):
            answer, _ = await self._read_call()
        if not answer.bulk_taken:
            self._close_bulk()
        return self._bulk is not None

    async def read(self) -> tuple[pb.KvFrame, Data]:
        async with asyncio.timeout(SILENCE_SECONDS):
            if self._bulk and (message := await bulk.receive(self._bulk)) is not None:
                return parse_frame(self._cipher.decrypt(message) if self._cipher else message)
            self._close_bulk()
            return await self._read_call()

    def close(self) -> None:
        self._call.cancel()
        self._close_bulk()

    async def _read_call(self) -> tuple[pb.KvFrame, Data]:
        message = await self._call.read()
        if not isinstance(message, bytes):
            raise _StreamEndedError("the call ended before the last page")
        return parse_frame(message)

    def _close_bulk(self) -> None:
        if self._bulk:
            self._bulk.close()
            self._bulk = None
