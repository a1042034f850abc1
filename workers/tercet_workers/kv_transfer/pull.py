"""The calls that get pages from another worker: Prefill, which computes them, and Fetch, which does not."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

import grpc

from tercet_core.runtime.metrics.worker import FetchOutcome, HandoffFailure
from tercet_core.runtime.tracing import RequestTrace
from tercet_proto.encodings import FORMAT_NAMES, Data
from tercet_proto.frames import FrameError, PageReader, WirePage, parse_frame
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.transport import SERVICE, SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.bulk import connect
from tercet_workers.kv_transfer.bulk_stream import KEY_BYTES, SLICE_PAGES, SLICE_SECONDS, BulkReceiver
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.kv_transfer.writer import OnPage, PageWriter
from tercet_workers.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

_FETCH_GRACE_SECONDS = 0.5
"""A fetch is given up when it has taken this much longer than computing would."""


class KvPullRequest(NamedTuple):
    """A sequence that wants the pages that it lacks, and the peers that the gateway named for it."""

    engine: Engine
    peers: PeerChannels
    sequence: Sequence
    tenant: str = ""
    source: pb.Source | None = None
    """A worker that the gateway expects to have the first pages cached."""
    prefill: pb.Peer | None = None
    trace: RequestTrace = RequestTrace()

    def message(self, peer: pb.Peer, pages: int) -> pb.PrefillRequest:
        model, trace = self.engine.model.info, self.trace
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
    """The peer ended the call before the last page."""


async def pull_pages(pull: KvPullRequest, prefill: pb.Peer, on_page: OnPage) -> bool:
    """Run a handoff and return whether every page came. After a failure, the pages that came are kept."""
    began, metrics = time.monotonic(), pull.engine.metrics
    request = pull.message(prefill, pull.sequence.reusable_pages)
    request.MergeFrom(pb.PrefillRequest(flex=pull.sequence.preemptible, source=pull.source))
    cause: HandoffFailure
    try:
        async with PageWriter(pull.engine, pull.sequence, on_page) as writer:
            await _receive(pull, prefill, "Prefill", request, writer)
    except grpc.aio.AioRpcError as error:
        cause = "unavailable" if error.code() == grpc.StatusCode.UNAVAILABLE else "refused"
        detail = f"{error.code().name}: {error.details()}"
    except TimeoutError:
        cause, detail = "silent", f"nothing came for {SILENCE_SECONDS:.0f} s"
    except FrameError as error:
        cause, detail = "corrupt", str(error)
    except Exception as error:
        # For example, the back end cannot import. The sequence must not be left waiting.
        cause, detail = "internal", repr(error)
    else:
        metrics.handoff_seconds.observe(time.monotonic() - began)
        pull.trace.span("handoff", began, peer=prefill.address, outcome="ok")
        return True
    metrics.handoff_failures[cause].inc()
    pull.trace.span("handoff", began, peer=prefill.address, outcome=cause)
    log.warning("handoff from %s failed, so the rest is computed here: %s", prefill.address, detail)
    return False


async def fetch_pages(pull: KvPullRequest, peer: pb.Peer, on_page: OnPage) -> None:
    """Fetch the sequence's `source_pages`, unless that peer has lately been slower than computing them."""
    engine, peers, sequence = pull.engine, pull.peers, pull.sequence
    metrics, start, began = engine.cache.store.metrics, sequence.computed, time.monotonic()
    pages = min(sequence.source_pages, sequence.reusable_pages)
    count, page_bytes = pages - start // PAGE_TOKENS, engine.cache.hot.page_bytes
    compute_seconds = engine.budget.prompt_seconds(start, count * PAGE_TOKENS)
    if peers.fetch_seconds(peer, count * page_bytes) > compute_seconds:
        metrics.fetches["too_slow"].inc()
        return
    outcome: FetchOutcome = "complete"
    try:
        async with (
            PageWriter(engine, sequence, on_page) as writer,
            asyncio.timeout(compute_seconds + _FETCH_GRACE_SECONDS),
        ):
            await _receive(pull, peer, "Fetch", pull.message(peer, pages), writer)
    except _StreamEndedError:
        outcome = "partial"
    except Exception as error:
        outcome = "failed"
        detail = error.details() if isinstance(error, grpc.aio.AioRpcError) else repr(error)
        log.warning("fetch from %s failed, so the rest is computed here: %s", peer.address, detail)
    fetched = (sequence.computed - start) // PAGE_TOKENS
    metrics.fetches[outcome].inc()
    pull.trace.span("fetch", began, peer=peer.address, pages=fetched, result=outcome)
    metrics.read["peer"].inc(fetched)
    if outcome != "partial":
        peers.record_fetch(peer, fetched * page_bytes, time.monotonic() - began)


async def _receive(
    pull: KvPullRequest, peer: pb.Peer, method: str, request: pb.PrefillRequest, writer: PageWriter
) -> None:
    spec, peers = pull.engine.cache.hot.spec, pull.peers
    sizes = {FORMAT_NAMES[code]: spec.page_bytes(FORMAT_NAMES[code]) for code in request.formats}
    reader = PageReader(pull.sequence.keys(len(request.tokens) // PAGE_TOKENS), request.first_page, sizes)
    with peers.channel(peer) as channel:
        stream = _FrameStream(channel, method, request)
        try:
            frame, data = await stream.read()
            offered = (request.bulk or request.encrypted_bulk) and frame.HasField("bulk_offer")
            if offered and not await stream.accept_bulk(peer.address, frame.bulk_offer):
                log.warning("no bulk connection to %s, so its pages come by gRPC", peer.address)
                peers.bulk_failed(peer)
            if page := reader.feed(frame, data):
                await writer.write(page)
            while not reader.complete:
                if stream.bulk and not pull.sequence.overflows:
                    await stream.load_ready_pages(stream.bulk, reader, writer)
                elif page := reader.feed(*await stream.read()):
                    await writer.write(page)
        finally:
            stream.close()


class _FrameStream:
    """The frames of one call, read from its bulk connection while it has one, and else from gRPC."""

    def __init__(self, channel: grpc.aio.Channel, method: str, request: pb.PrefillRequest) -> None:
        call: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/{method}")
        self._call = call(request.SerializeToString())
        self._encrypted = request.encrypted_bulk
        self.bulk: BulkReceiver | None = None

    async def accept_bulk(self, address: str, offer: pb.BulkOffer) -> bool:
        """Connect, and return whether frames will come that way. The peer decides, so both ends agree."""
        if self._encrypted and len(offer.key) != KEY_BYTES:
            raise FrameError("a bulk offer has a bad key, or none")
        if connection := await connect(address, offer):
            self.bulk = BulkReceiver(connection, offer.key if self._encrypted else b"")
        async with asyncio.timeout(SILENCE_SECONDS):
            answer, _ = await self._read_call()
        if not answer.bulk_taken:
            self._close_bulk()
        return self.bulk is not None

    async def read(self) -> tuple[pb.KvFrame, Data]:
        async with asyncio.timeout(SILENCE_SECONDS):
            while self.bulk and not self.bulk.ended:
                await self.bulk.wait_for_data()
                if (message := self.bulk.read_now()) is not None:
                    return parse_frame(message)
            self._close_bulk()
            return await self._read_call()

    async def load_ready_pages(self, bulk: BulkReceiver, reader: PageReader, writer: PageWriter) -> None:
        """Wait for data, then receive, check and write pages for one time slice on the copy thread."""
        errors: list[FrameError] = []

        def pages() -> Iterator[WirePage]:
            deadline = time.monotonic() + SLICE_SECONDS
            try:
                while time.monotonic() < deadline and (message := bulk.read_now(deadline)) is not None:
                    if page := reader.feed(*parse_frame(message)):
                        yield page
            except FrameError as error:  # It is raised later, so that the pages before it are kept.
                errors.append(error)

        async with asyncio.timeout(SILENCE_SECONDS):
            await bulk.wait_for_data()
        await writer.write_from(reader.missing[:SLICE_PAGES], pages())
        if errors:
            raise errors[0]
        if bulk.ended:
            self._close_bulk()

    def close(self) -> None:
        self._call.cancel()
        self._close_bulk()

    async def _read_call(self) -> tuple[pb.KvFrame, Data]:
        message = await self._call.read()
        if not isinstance(message, bytes):
            raise _StreamEndedError("the call ended before the last page")
        return parse_frame(message)

    def _close_bulk(self) -> None:
        if self.bulk:
            self.bulk.close()
            self.bulk = None
