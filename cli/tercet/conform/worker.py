"""The worker under test, with the calls and checks that many rules share."""

import asyncio
import random
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet.conform.errors import require
from tercet.conform.pages import ReceivedPage, assemble_pages, joined_kv, relative_errors
from tercet.conform.peer import ScriptedPeer
from tercet.conform.reference import Floats, ReferenceModel, ReferenceOutput
from tercet.conform.session import SequenceRecord, SessionClient, new_tenant
from tercet_core.settings.process import CredentialSettings
from tercet_proto.encodings import FORMAT_NAMES
from tercet_proto.keys import PAGE_TOKENS, page_keys, root_key
from tercet_proto.kv_spec import KvSpec, PageFormat
from tercet_proto.transport import HEARTBEAT_SECONDS, SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

PAGES = 3
PAGED_TOKENS = PAGES * PAGE_TOKENS
NEEDED_CONTEXT = PAGED_TOKENS + PAGE_TOKENS
LONGEST_GAP_SECONDS = 2.5 * HEARTBEAT_SECONDS
"""Allows for the network and this machine's load, since heartbeats are timed on arrival."""
KV_TOLERANCE = 0.15
"""The relative error allowed in any layer of a page."""
LOGPROB_TOLERANCE = 0.3
"""The largest mean difference from the reference, over the likeliest tokens."""
SCORED = {"top_logprobs": 16}
"""The sampling of a sequence that `logprob_error` will check."""

PagesCall = grpc.aio.UnaryStreamCall[pb.PrefillRequest, pb.KvFrame]
BadCall = tuple[str, dict[str, Any], str]
"""A case's name, its request's fields, and the status that it must get."""


@dataclass
class WorkerUnderTest:
    """A connection to the worker, with the prompt, reference model and peer that all rules share."""

    host: str
    port: int
    trust: CredentialSettings
    """The credentials that `channel` has."""
    channel: grpc.aio.Channel
    info: pb.WorkerInfo
    model: pb.ModelInfo
    reference: ReferenceModel
    peer: ScriptedPeer
    wait_for_drain: bool
    _outputs: dict[tuple[int, ...], ReferenceOutput] = field(default_factory=dict)

    @cached_property
    def prompt(self) -> list[int]:
        """Full pages, then a tail that repeats part of the first, so that the output depends on the pages."""
        pages = self.random_tokens(PAGED_TOKENS, seed=0)
        return pages + pages[10:14]

    @property
    def formats(self) -> list[PageFormat]:
        return [FORMAT_NAMES[code] for code in self.model.kv_formats if code in FORMAT_NAMES]

    def random_tokens(self, count: int, seed: int) -> list[int]:
        """Avoids both ends of the vocabulary, where special and untrained tokens are."""
        size = self.reference.shape.vocabulary_size
        return random.Random(seed).choices(range(size // 32, size // 2), k=count)

    def page_keys(self, tenant: str, prompt: Sequence[int] | None = None) -> list[bytes]:
        return page_keys(root_key(self.model.fingerprint, tenant), prompt or self.prompt)

    async def reference_kv(self) -> Floats:
        """The correct KV of the prompt's full pages."""
        return (await self._reference_output([])).kv[:, :, :, :PAGED_TOKENS]

    async def logprob_error(self, run: SequenceRecord) -> float:
        """The run's largest logprob error at any position. The run must have started from `prompt`."""
        require(run.tokens and len(run.logprobs) == len(run.tokens), "logprobs must come one for each token")
        named = [*run.tokens, *(token for entry in run.logprobs for token in entry.top_tokens)]
        require(max(named) < self.model.vocabulary_size, f"token {max(named)} is not in the vocabulary")
        errors = []
        expected = (await self._reference_output(run.tokens[:-1])).logprobs
        for token, entry, reference in zip(run.tokens, run.logprobs, expected, strict=True):
            counts = {len(entry.top_tokens), len(entry.top_logprobs)}
            require(counts == {SCORED["top_logprobs"]}, "top_logprobs must give as many tokens as asked for")
            errors.append(np.abs(reference[list(entry.top_tokens)] - list(entry.top_logprobs)).mean())
            errors.append(abs(reference[token] - entry.logprob))
        return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))

    def prefill_call(self, *, fetch: bool = False, **fields: Any) -> PagesCall:
        defaults: dict[str, Any] = {
            "instance": self.info.instance,
            "fingerprint": self.model.fingerprint,
            "tenant": new_tenant(),
            "tokens": self.prompt[:PAGED_TOKENS],
            "formats": self.model.kv_formats[:1],
        }
        stub = WorkerStub(self.channel)
        return (stub.Fetch if fetch else stub.Prefill)(pb.PrefillRequest(**(defaults | fields)))

    async def prefill(self, **fields: Any) -> list[ReceivedPage]:
        sent = [frame async for frame in self.prefill_call(**fields)]
        count = len(fields.get("tokens", self.prompt)) // PAGE_TOKENS
        return assemble_pages(KvSpec.of(self.model), sent, range(fields.get("first_page", 0), count))

    async def prefill_status(self, **fields: Any) -> str:
        """The status code's name, or "pages" as soon as any page data arrives."""
        call = self.prefill_call(**fields)
        try:
            async for frame in call:
                if frame.data:
                    return "pages"
        except grpc.aio.AioRpcError as error:
            return error.code().name
        finally:
            call.cancel()
        return "OK"

    async def require_statuses(self, cases: Iterable[BadCall], *, fetch: bool = False) -> None:
        wrong = [
            f"{case} gave {status}, not {right}"
            for case, fields, right in cases
            if (status := await self.prefill_status(fetch=fetch, **fields)) != right
        ]
        require(not wrong, "; ".join(wrong))

    async def require_correct(self, pages: list[ReceivedPage], first: int = 0) -> None:
        expected = (await self.reference_kv())[:, :, :, first * PAGE_TOKENS :]
        error = relative_errors(joined_kv(pages), expected).max()
        message = f"its pages are off by {error:.0%}, where {KV_TOLERANCE:.0%} is allowed"
        require(error <= KV_TOLERANCE, message)

    async def health(self, service: str) -> bool:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = await health_pb2_grpc.HealthStub(self.channel).Check(request)  # type: ignore[attr-defined]
        return bool(reply.status == reply.SERVING)

    @asynccontextmanager
    async def session(self) -> AsyncIterator[SessionClient]:
        call = WorkerStub(self.channel).Session()
        try:
            yield SessionClient(call, self.model.name)
        finally:
            call.cancel()

    @asynccontextmanager
    async def no_leaks(self, after: str) -> AsyncIterator[None]:
        """Requires that the block leaves no sequence running and no further page in use."""
        before = await self._idle_load(None)
        yield
        load = await self._idle_load(before.used_pages)
        when = f"{SILENCE_SECONDS:.0f} s after {after}"
        require(not _busy(load), f"{load.running} sequences run and {load.waiting} wait {when}")
        leaked = load.used_pages - before.used_pages
        require(leaked <= 0, f"it leaks pages: {leaked} more are in use {when}")

    async def _idle_load(self, used_pages: int | None) -> pb.Load:
        """Polls the load until the worker is idle, or for a few seconds. A new session reports it at once."""
        deadline = asyncio.get_running_loop().time() + SILENCE_SECONDS
        while True:
            async with self.session() as session:
                load = (await session.update()).load
            idle = not _busy(load) and (used_pages is None or load.used_pages <= used_pages)
            if idle or asyncio.get_running_loop().time() > deadline:
                return load
            await asyncio.sleep(0.1)

    async def _reference_output(self, output: Sequence[int]) -> ReferenceOutput:
        key = tuple(output)
        if key not in self._outputs:
            tokens = [*self.prompt, *output]
            self._outputs[key] = await asyncio.to_thread(self.reference.run, tokens, len(output) + 1)
        return self._outputs[key]


def _busy(load: pb.Load) -> bool:
    return bool(load.running or load.waiting)
