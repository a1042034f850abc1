"""Rules for sharing a cache, in either role. A worker may offer each part or not."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc

from tercet.conform.errors import NotTestedError, ViolationError, require
from tercet.conform.pages import encode_frames, joined_kv
from tercet.conform.peer import PeerScript
from tercet.conform.rules.base import RuleList
from tercet.conform.session import SessionClient, new_tenant
from tercet.conform.tolerances import KV_TOLERANCE, LOGPROB_TOLERANCE
from tercet.conform.worker import BadCall, WorkerUnderTest
from tercet_proto.frames import checksum
from tercet_proto.keys import PAGE_TOKENS, SHORT_KEY_BYTES
from tercet_proto.transport import SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb

RULES = RuleList()

_COMPUTES = ("describe", "events", "answers", "frames", "page-layout", "page-rope", "page-values")
"""The rules that show that a worker computes correctly. Each role has some of them."""


@RULES.add(*_COMPUTES)
async def fetch_pages(worker: WorkerUnderTest) -> None:
    """Fetch gives the pages that the worker has computed, from first_page on, with their checksums."""
    tenant = await worker.cached(worker.expected.pages)
    keys = worker.page_keys(tenant)
    for first in (0, worker.expected.pages - 1):
        sent = await worker.fetch(tenant=tenant, first_page=first)
        if not (sent or first):
            raise NotTestedError("it keeps no pages after their use")
        pages = worker.assemble(sent, range(first, worker.expected.pages))
        for number, page in enumerate(pages, first):
            right = {frame.checksum for frame in page.frames} == {checksum(keys[number], page.data)}
            require(right, f"page {number} has the wrong checksum; its key is {keys[number].hex()}")
        await worker.expected.require_kv(joined_kv(pages), first)


@RULES.add(*_COMPUTES, "fetch-pages")
async def fetch_end(worker: WorkerUnderTest) -> None:
    """Fetch ends with OK at the first page that the worker lacks, and computes nothing."""
    tenant = await worker.cached(1)
    for _ in range(2):  # The second call would find any page that the first had caused to be computed.
        numbers = sorted({frame.page for frame in await worker.fetch(tenant=tenant)})
        require(numbers in ([], [0]), f"the pages {numbers} came, but it had been given only the first")


@RULES.add(*_COMPUTES, "fetch-pages", "fetch-end")
async def fetch_tenants(worker: WorkerUnderTest) -> None:
    """Fetch gives no tenant another's pages."""
    await worker.cached(worker.expected.pages)
    require(not await worker.fetch(tenant=new_tenant()), "a new tenant was sent pages")


@RULES.add()
async def fetch_errors(worker: WorkerUnderTest) -> None:
    """Each bad Fetch call gets the status in the protocol's table."""
    await worker.require_fetch()
    cases: list[BadCall] = [
        ("another instance", {"instance": "other"}, "FAILED_PRECONDITION"),
        ("another fingerprint", {"fingerprint": bytes(32)}, "FAILED_PRECONDITION"),
        ("part of a page", {"tokens": [1] * (PAGE_TOKENS + 1)}, "INVALID_ARGUMENT"),
        ("first_page past the end", {"first_page": worker.expected.pages}, "INVALID_ARGUMENT"),
        ("no format", {"formats": []}, "INVALID_ARGUMENT"),
    ]
    await worker.require_statuses(cases, fetch=True)


@RULES.add(*_COMPUTES)
async def cache_reports(worker: WorkerUnderTest) -> None:
    """Open sessions and new ones are told the first 8 bytes of the key of each page that it has kept."""
    tenant = new_tenant()
    keys = {key[:SHORT_KEY_BYTES] for key in worker.page_keys(tenant)}
    async with worker.session() as session:
        held = _apply(set(), (await session.update()).cache)
        await worker.compute(tenant, worker.expected.pages)
        await _read_reports(session, held, keys)
    if not held:
        raise NotTestedError("it reports no pages")
    require(
        keys <= held,
        f"an open session was told of {len(keys & held)} of a prompt's {worker.expected.pages} pages",
    )
    async with worker.session() as session:
        await _read_reports(session, held := set(), keys)
    require(
        keys <= held,
        f"a new session was told of {len(keys & held)} of a prompt's {worker.expected.pages} pages",
    )


@RULES.add(*_COMPUTES)
async def sources(worker: WorkerUnderTest) -> None:
    """A source changes no result, whether it has the pages, lacks them, fails, stalls or sends wrong ones."""
    kv, own, asked = await worker.expected.kv(), worker.formats[0], False
    endings: dict[str, dict[str, Any]] = {
        "has the pages": {},
        "has only the first": {},
        "sends another tenant's": {},
        "fails": {"status": grpc.StatusCode.UNAVAILABLE},
        "stalls": {"hold": True, "heartbeats": False},
    }
    for case, ending in endings.items():
        tenant = new_tenant()
        if case == "sends another tenant's":
            pages = encode_frames(worker.page_keys(new_tenant()), kv.map(lambda part: -4 * part), own)
        else:
            count = worker.expected.pages if case == "has the pages" else 1
            pages = encode_frames(worker.page_keys(tenant), kv, own)[:count]
        script = PeerScript([frame for page in pages for frame in page], **ending)
        try:
            await _check_result(
                worker, tenant, pb.Source(peer=worker.peer.register(script), pages=worker.expected.pages + 1)
            )
        except ViolationError as violation:
            raise ViolationError(f"with a source that {case}, {violation}") from None
        if script.request:
            asked = True
            require(script.request.tenant == tenant, "it asks the source for another tenant's pages")
    if not asked:
        raise NotTestedError(f"it ignores sources, or cannot reach {worker.peer.address}; see --dial")


async def _check_result(worker: WorkerUnderTest, tenant: str, source: pb.Source) -> None:
    if worker.info.role == pb.ROLE_PREFILL:
        kv = joined_kv(await worker.prefill(tenant=tenant, source=source))
        error = worker.expected.kv_error(kv, await worker.expected.kv())
        require(error <= KV_TOLERANCE, f"its pages are off by {error:.0%}")
    else:
        async with worker.session() as session:
            run = await session.generate(tenant=tenant, **worker.expected.scored(), source=source)
        error = await worker.expected.logprob_error(run)
        require(error <= LOGPROB_TOLERANCE, f"logprobs are off by {error:.2f}")


async def _read_reports(session: SessionClient, held: set[bytes], wanted: set[bytes]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(SILENCE_SECONDS):
            while not wanted <= held:
                _apply(held, (await session.update()).cache)


def _apply(held: set[bytes], changes: pb.CacheChanges) -> set[bytes]:
    for data, change in ((changes.added, held.update), (changes.removed, held.difference_update)):
        require(len(data) % SHORT_KEY_BYTES == 0, f"a list of short keys has {len(data)} bytes")
        change(data[at : at + SHORT_KEY_BYTES] for at in range(0, len(data), SHORT_KEY_BYTES))
    return held
