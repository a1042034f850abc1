"""Rules for a prefill worker. The suite plays the decode worker."""

import time

from tercet.conform.errors import require
from tercet.conform.kv import PLAIN, ROTATED
from tercet.conform.pages import joined_kv
from tercet.conform.rules.base import RuleList
from tercet.conform.session import new_tenant
from tercet.conform.tolerances import KV_TOLERANCE, ROUNDING
from tercet.conform.worker import LONGEST_GAP_SECONDS, BadCall, WorkerUnderTest
from tercet_proto.encodings import WIRE_FORMATS
from tercet_proto.frames import checksum
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import PageFormat

RULES = RuleList()

_UNKNOWN_FORMAT = 99


@RULES.add("describe")
async def frames(worker: WorkerUnderTest) -> None:
    """Whole pages come in order from first_page on, in frames of at most 1 MiB."""
    await worker.prefill()
    await worker.prefill(first_page=worker.expected.pages - 1)


@RULES.add("describe", "frames")
async def checksums(worker: WorkerUnderTest) -> None:
    """Each frame has the CRC-32 of its page's key and bytes."""
    tenant = f"{new_tenant()}-é"
    keys = worker.page_keys(tenant)
    for number, page in enumerate(await worker.prefill(tenant=tenant)):
        sent, right = {frame.checksum for frame in page.frames}, checksum(keys[number], page.data)
        require(sent != {checksum(b"", page.data)}, "the checksum covers the page's bytes but not its key")
        require(len(sent) == 1, f"the frames of page {number} have different checksums")
        require(sent == {right}, f"page {number} has the wrong checksum; its key is {keys[number].hex()}")


@RULES.add("describe", "frames")
async def page_layout(worker: WorkerUnderTest) -> str:
    """The first layer's values or latents, which depend on the layout alone, are the reference's."""
    kv = joined_kv(await worker.prefill())
    return await worker.expected.require_kv(kv, layers=1, parts=[PLAIN], tolerance=ROUNDING)


@RULES.add("describe", "frames", "page-layout")
async def page_rope(worker: WorkerUnderTest) -> str:
    """The first layer's keys or rotary parts are the reference's: after RoPE, in its pairs, unscaled."""
    kv = joined_kv(await worker.prefill())
    return await worker.expected.require_kv(kv, layers=1, parts=[ROTATED], tolerance=ROUNDING)


@RULES.add("describe", "frames", "page-layout", "page-rope")
async def page_values(worker: WorkerUnderTest) -> str:
    """Every layer's keys and values are the reference's."""
    return await worker.expected.require_kv(joined_kv(await worker.prefill()))


@RULES.add("describe", "frames")
async def formats(worker: WorkerUnderTest) -> None:
    """It sends each format that it lists, prefers its own, and uses int8 only if both ends list that."""
    own, tenant = worker.formats[0], new_tenant()
    kv = joined_kv(await worker.prefill(tenant=tenant))
    lossless: list[PageFormat] = [name for name in reversed(worker.formats) if name != "int8"]
    cases: list[tuple[list[PageFormat], PageFormat]] = [([name], name) for name in worker.formats]
    cases += [(lossless, own), (["int8", own], "int8" if "int8" in worker.formats else own)]
    for asked, right in cases:
        codes = [_UNKNOWN_FORMAT, *(WIRE_FORMATS[name] for name in asked)]
        pages = await worker.prefill(tenant=tenant, formats=codes)
        sent = ", ".join(sorted({page.format for page in pages}))
        require(sent == right, f"asked for {' or '.join(asked)}, it sent {sent}, not {right}")
        error = worker.expected.kv_error(joined_kv(pages), kv)
        require(error <= ROUNDING, f"its {right} pages differ from its {own} pages by {error:.1%}")


@RULES.add("describe", "frames")
async def prefix_cache(worker: WorkerUnderTest) -> None:
    """A call that extends an earlier one gives the same pages, and no tenant hits another's."""
    tenant = new_tenant()
    whole = joined_kv(await worker.prefill())
    first = await worker.prefill(tenant=tenant, tokens=worker.expected.prompt[:PAGE_TOKENS])
    require(not first[0].frames[0].cached, "a new tenant's page is marked as cached")
    rest = joined_kv(await worker.prefill(tenant=tenant, first_page=1))
    error = worker.expected.kv_error(rest, whole[PAGE_TOKENS:])
    message = f"pages after first_page differ by {error:.1%} from those of one whole call"
    require(error <= KV_TOLERANCE, message)


@RULES.add("describe", "frames", "page-values")
async def flex(worker: WorkerUnderTest) -> None:
    """A flex call gives the same pages as any other."""
    flexible, plain = await worker.prefill(flex=True), await worker.prefill()
    error = worker.expected.kv_error(joined_kv(flexible), joined_kv(plain))
    require(error <= KV_TOLERANCE, f"as flex, its pages differ by {error:.1%}")


@RULES.add()
async def prefill_errors(worker: WorkerUnderTest) -> None:
    """Each bad Prefill call gets the status in the protocol's table."""
    unknown_token = worker.model.vocabulary_size
    too_many = (worker.model.max_tokens // PAGE_TOKENS + 1) * PAGE_TOKENS
    cases: list[BadCall] = [
        ("another instance", {"instance": "other"}, "FAILED_PRECONDITION"),
        ("another fingerprint", {"fingerprint": bytes(32)}, "FAILED_PRECONDITION"),
        ("no tokens", {"tokens": []}, "INVALID_ARGUMENT"),
        ("part of a page", {"tokens": [1] * (PAGE_TOKENS + 1)}, "INVALID_ARGUMENT"),
        ("a token past the vocabulary", {"tokens": [unknown_token] * PAGE_TOKENS}, "INVALID_ARGUMENT"),
        ("first_page past the end", {"first_page": worker.expected.pages}, "INVALID_ARGUMENT"),
        ("no known format", {"formats": [_UNKNOWN_FORMAT]}, "INVALID_ARGUMENT"),
        ("more than max_tokens", {"tokens": [1] * too_many}, "OUT_OF_RANGE"),
    ]
    await worker.require_statuses(cases)


@RULES.add()
async def prefill_role(worker: WorkerUnderTest) -> None:
    """A Start fails with CODE_UNAVAILABLE."""
    async with worker.session() as session:
        run = await session.start()
        await session.until(lambda: run.ending)
    require(run.ending == "CODE_UNAVAILABLE", f"it ended with {run.ending}")


@RULES.add("describe", "frames")
async def leaks(worker: WorkerUnderTest) -> None:
    """A finished call holds no pages."""
    async with worker.no_leaks("a call ended"):
        await worker.prefill()


@RULES.add("leaks")
async def cancellation(worker: WorkerUnderTest) -> None:
    """The longest call is accepted, has heartbeats until its first page, and is freed when cancelled."""
    pages = worker.model.max_tokens // PAGE_TOKENS
    tokens = worker.expected.random_tokens(pages * PAGE_TOKENS, seed=1)
    async with worker.no_leaks("a call was cancelled"):
        # Far enough in that a slow worker has nothing to send for a while.
        call = worker.prefill_call(tokens=tokens, first_page=min(pages // 2, 16))
        try:
            last_frame = time.monotonic()
            async for frame in call:
                gap, last_frame = time.monotonic() - last_frame, time.monotonic()
                require(gap <= LONGEST_GAP_SECONDS, f"{gap:.1f} s passed without a frame")
                if frame.data:
                    break
        finally:
            call.cancel()
