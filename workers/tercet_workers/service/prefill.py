"""Prefill's side of a handoff: compute a prompt's pages, and send each chunk while the next is computed.

The call is the only lease on the pages. However it ends, they are released and stay as a cache.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext

from tercet_proto.frames import WirePage, serialise_page
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.pages import convert_page
from tercet_proto.transport import HEARTBEAT_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Sampled
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.bulk import BulkListener, WriteFrame
from tercet_workers.kv_transfer.loader import KvLoader, KvSources
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.scheduling.sequence import SequenceStatus
from tercet_workers.service.messages import RefusedRequestError, agreed_format, prefill_sequence, trace_of

log = logging.getLogger(__name__)

_HEARTBEAT = pb.KvFrame().SerializeToString()


class PrefillHandler:
    def __init__(
        self, request: pb.PrefillRequest, engine: Engine, peers: PeerChannels, is_stuck: Callable[[], bool]
    ) -> None:
        self._is_stuck = is_stuck
        self._trace = trace_of(request.trace)
        self._sequence = prefill_sequence(request, engine.model.info)
        self._format = agreed_format(request, engine.model.info)
        self._request = request
        self._engine = engine
        self._progress = asyncio.Event()
        sources = KvSources(
            request.tenant, request.source if request.HasField("source") else None, trace=self._trace
        )
        self._loader = KvLoader(self._sequence, engine, peers, sources, arrived=self._progress.set)
        self._failure: str | None = None

    async def stream(self, write: WriteFrame, listener: BulkListener) -> None:
        began = time.monotonic()
        self._engine.add(self._sequence, self)
        bulk = listener.is_wanted(self._request)
        try:
            async with listener.offer(write) if bulk else nullcontext(write) as chosen:
                await self._send_pages(chosen, began)
        finally:
            self._loader.stop()
            facts = {"tokens": self._sequence.computed, "cached_tokens": self._loader.cached_tokens}
            outcome = "failed" if self._failure else "cancelled" if self._sequence.pending else "ok"
            self._engine.remove(self._sequence)
            self._trace.record(log, "prefill", began, **facts, outcome=outcome)

    async def _send_pages(self, write: WriteFrame, began: float) -> None:
        sequence, metrics = self._sequence, self._engine.metrics
        for number, key in enumerate(sequence.keys(sequence.reusable_pages)):
            if number < self._request.first_page:
                continue
            await self._wait_for(number, write)
            page = self._export(number)
            # Counted first: the caller cancels once it has the last page, maybe before `write` returns.
            metrics.handoff_bytes.inc(len(page.data))
            if number == sequence.reusable_pages - 1:
                metrics.handoff_seconds.observe(time.monotonic() - began)
            for frame in serialise_page(page, key):
                await write(frame)

    def on_admitted(self) -> None:
        self._loader.start()
        self._progress.set()

    def on_preempted(self) -> None:
        self._loader.stop()

    def on_step(self, samples: list[Sampled], status: SequenceStatus) -> None:
        self._progress.set()

    def on_failed(self, message: str) -> None:
        self._loader.stop()
        self._failure = message
        self._progress.set()

    async def _wait_for(self, page: int, write: WriteFrame) -> None:
        """Steps that bring no page to send do not put the heartbeat off."""
        beat = asyncio.get_running_loop().time() + HEARTBEAT_SECONDS
        while self._sequence.computed < (page + 1) * PAGE_TOKENS:
            if self._is_stuck():  # Heartbeats would keep decode waiting for ever.
                self._failure = "the engine hangs"
            if self._failure:
                raise RefusedRequestError(pb.Failure.CODE_INTERNAL, self._failure)
            self._progress.clear()
            try:
                async with asyncio.timeout_at(beat):
                    await self._progress.wait()
            except TimeoutError:
                await write(_HEARTBEAT)
                beat = asyncio.get_running_loop().time() + HEARTBEAT_SECONDS

    def _export(self, number: int) -> WirePage:
        model = self._engine.model
        held = model.backend.export_page(self._sequence.pages[number])
        data = convert_page(held, model.backend.kv_format, self._format, self._engine.cache.shape)
        return WirePage(number, self._format, data, cached=number * PAGE_TOKENS < self._loader.cached_tokens)
