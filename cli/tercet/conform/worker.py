"""The worker under test, with the calls and checks that many rules share."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet.conform.errors import NotTestedError, require
from tercet.conform.expected import Expected
from tercet.conform.kv import Kv
from tercet.conform.pages import ReceivedPage, assemble_pages, encode_frames
from tercet.conform.peer import PeerScript, ScriptedPeer
from tercet.conform.reference.model import ReferenceModel
from tercet.conform.session import SequenceRecord, SessionClient, new_tenant
from tercet_core.settings.process import CredentialSettings
from tercet_proto.encodings import FORMAT_NAMES
from tercet_proto.keys import PAGE_TOKENS, page_keys, root_key
from tercet_proto.kv_spec import PageFormat
from tercet_proto.transport import HEARTBEAT_SECONDS, SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

LONGEST_GAP_SECONDS = 2.5 * HEARTBEAT_SECONDS
"""Allows for the network and this machine's load, since heartbeats are timed on arrival."""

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
    expected: Expected
    peer: ScriptedPeer
    wait_for_drain: bool

    @property
    def formats(self) -> list[PageFormat]:
        return [FORMAT_NAMES[code] for code in self.model.kv_formats if code in FORMAT_NAMES]

    def page_keys(self, tenant: str, prompt: Sequence[int] | None = None) -> list[bytes]:
        return page_keys(root_key(self.model.fingerprint, tenant), prompt or self.expected.prompt)

    def assemble(self, sent: Iterable[pb.KvFrame], numbers: range) -> list[ReceivedPage]:
        return assemble_pages(self.expected.shape.kv_spec, sent, numbers)

    def prefill_call(self, *, fetch: bool = False, **fields: Any) -> PagesCall:
        defaults: dict[str, Any] = {
            "instance": self.info.instance,
            "fingerprint": self.model.fingerprint,
            "tenant": new_tenant(),
            "tokens": self.expected.paged,
            "formats": self.model.kv_formats[:1],
        }
        stub = WorkerStub(self.channel)
        return (stub.Fetch if fetch else stub.Prefill)(pb.PrefillRequest(**(defaults | fields)))

    async def prefill(self, **fields: Any) -> list[ReceivedPage]:
        sent = [frame async for frame in self.prefill_call(**fields)]
        count = len(fields.get("tokens", self.expected.paged)) // PAGE_TOKENS
        return self.assemble(sent, range(fields.get("first_page", 0), count))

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

    async def fetch(self, **fields: Any) -> list[pb.KvFrame]:
        return [frame async for frame in self.prefill_call(fetch=True, **fields) if frame.data]

    async def require_fetch(self) -> None:
        if await self.prefill_status(fetch=True) == "UNIMPLEMENTED":
            raise NotTestedError("it does not offer Fetch")

    async def compute(self, tenant: str, pages: int) -> None:
        """Has the worker compute this many of the prompt's pages."""
        if self.info.role == pb.ROLE_PREFILL:
            await self.prefill(tenant=tenant, tokens=self.expected.prompt[: pages * PAGE_TOKENS])
        else:
            async with self.session() as session:
                await session.generate(tenant=tenant, prompt=self.expected.prompt[: pages * PAGE_TOKENS + 1])

    async def cached(self, pages: int) -> str:
        """A new tenant, for which the worker has computed this many of the prompt's pages."""
        await self.require_fetch()
        await self.compute(tenant := new_tenant(), pages)
        return tenant

    async def run_on_pages(
        self,
        session: SessionClient,
        kv: Kv,
        page_format: PageFormat | None = None,
        tail: int | None = None,
        **fields: Any,
    ) -> SequenceRecord:
        """Hands off `kv` as the pages of a decoy, which ends with the prompt's tail, or that much of it.

        A worker that ignored the pages and computed the decoy itself would give another answer.
        """
        tenant, expected = new_tenant(), self.expected
        decoy = expected.random_tokens(kv.tokens, seed=2) + expected.prompt[kv.tokens :][:tail]
        pages = encode_frames(self.page_keys(tenant, decoy), kv, page_format or self.formats[0])
        peer = self.peer.register(PeerScript([frame for page in pages for frame in (pb.KvFrame(), *page)]))
        fields = expected.scored() | fields | {"tenant": tenant, "prompt": decoy, "prefill": peer}
        return await session.generate(**fields)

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


def _busy(load: pb.Load) -> bool:
    return bool(load.running or load.waiting)
