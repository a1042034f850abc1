"""Prefill's side of a handoff: compute a prompt's pages, and send each chunk while the next is computed.

The worker holds the pages only while the gRPC call is open. However the call ends, they stay as a cache.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Self

from tercet_proto.frames import WirePage
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.transport import HEARTBEAT_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Sampled
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.bulk import BulkListener, WriteFrame
from tercet_workers.kv_transfer.loader import KvLoader
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.kv_transfer.pull import KvPullRequest
from tercet_workers.kv_transfer.sender import PageSender
from tercet_workers.scheduling.sequence import SequenceStatus
from tercet_workers.service.messages import RefusedRequestError, agreed_format, prefill_sequence, trace_of

log = logging.getLogger(__name__)

_HEARTBEAT = pb.KvFrame().SerializeToString()


class PromptRun:
    """Gets a prompt's KV into the hot tier, and generates nothing. The pages stay until `with` ends."""

    def __init__(self, pull: KvPullRequest, *, counts_hits: bool = True) -> None:
        self._engine, self._sequence = pull.engine, pull.sequence
        self.loader = KvLoader(pull, counts_hits=counts_hits)
        self.changed = self.loader.progress
        self.lost_pages = False
        self.failure: str | None = None

    def __enter__(self) -> Self:
        self._engine.add(self._sequence, self)
        return self

    def __exit__(self, *_: object) -> None:
        self.loader.stop()
        self._engine.remove(self._sequence)

    def on_admitted(self) -> None:
        self.loader.start()
        self.changed.set()

    def on_preempted(self) -> None:
        self.loader.stop()
        self.lost_pages = True
        self.changed.set()

    def on_step(self, samples: list[Sampled], status: SequenceStatus) -> None:
        self.changed.set()

    def on_failed(self, message: str) -> None:
        self.failure = message
        self.on_preempted()


class PrefillHandler:
    """Serves one Prefill call."""

    def __init__(
        self, request: pb.PrefillRequest, engine: Engine, peers: PeerChannels, is_stuck: Callable[[], bool]
    ) -> None:
        self._is_stuck = is_stuck
        self._trace = trace_of(request.trace)
        self._sequence = prefill_sequence(request, engine.model.info)
        self._format = agreed_format(request, engine.model.info)
        self._request = request
        self._engine = engine
        source = request.source if request.HasField("source") else None
        pull = KvPullRequest(engine, peers, self._sequence, request.tenant, source, trace=self._trace)
        self._run = PromptRun(pull)

    async def stream(self, write: WriteFrame, listener: BulkListener) -> None:
        began = time.monotonic()
        with self._run as run:
            try:
                async with listener.offer(write, wanted=listener.is_wanted(self._request)) as chosen:
                    await self._send_pages(chosen, began)
            finally:
                facts = {"tokens": self._sequence.computed, "cached_tokens": run.loader.cached_tokens}
                outcome = "failed" if run.failure else "cancelled" if self._sequence.pending else "ok"
                self._trace.record(log, "prefill", began, **facts, outcome=outcome)

    async def _send_pages(self, write: WriteFrame, began: float) -> None:
        sequence, metrics = self._sequence, self._engine.metrics
        keys, first = sequence.keys(sequence.reusable_pages), self._request.first_page

        def count(page: WirePage) -> WirePage:
            # Counted first: the caller cancels once it has the last page, maybe before the send returns.
            metrics.handoff_bytes.inc(len(page.data))
            if page.number + 1 == len(keys):
                metrics.handoff_seconds.observe(time.monotonic() - began)
            return page._replace(cached=page.number * PAGE_TOKENS < self._run.loader.cached_tokens)

        sender = PageSender(self._engine.cache, write, self._format, keys, first, count)
        while sender.next_page < len(keys):
            await self._wait_for(sender.next_page, write)
            await sender.send_held([*sequence.pages[sender.next_page : sequence.computed // PAGE_TOKENS]])

    async def _wait_for(self, number: int, write: WriteFrame) -> None:
        """Send heartbeats until that page is computed. Steps that finish no page do not delay them."""
        beat = asyncio.get_running_loop().time() + HEARTBEAT_SECONDS
        while self._sequence.computed < (number + 1) * PAGE_TOKENS:
            if self._is_stuck():  # Heartbeats would keep decode waiting for ever.
                self._run.failure = "the engine hangs"
            if self._run.failure:
                raise RefusedRequestError(pb.Failure.CODE_INTERNAL, self._run.failure)
            self._run.changed.clear()
            try:
                async with asyncio.timeout_at(beat):
                    await self._run.changed.wait()
            except TimeoutError:
                await write(_HEARTBEAT)
                beat = asyncio.get_running_loop().time() + HEARTBEAT_SECONDS
