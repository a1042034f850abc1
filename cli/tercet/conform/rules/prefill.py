"""Rules for a prefill worker. The suite plays the decode worker."""

import time

import numpy as np

from tercet.conform.errors import ViolationError, require
from tercet.conform.layout_faults import layout_faults
from tercet.conform.pages import joined_kv, relative_errors
from tercet.conform.rules.base import RuleList
from tercet.conform.session import new_tenant
from tercet.conform.worker import KV_TOLERANCE, LONGEST_GAP_SECONDS, PAGES, BadCall, WorkerUnderTest
from tercet_proto.encodings import WIRE_FORMATS
from tercet_proto.frames import checksum
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import PageFormat

RULES = RuleList()

_ROUNDING = 0.03
"""The relative error allowed where rounding has not added up over layers."""
_UNKNOWN_FORMAT = 99


@RULES.add("describe")
async def frames(worker: WorkerUnderTest) -> None:
    """Whole pages come in order from first_page on, in frames of at most 1 MiB."""
    await worker.prefill()
    await worker.prefill(first_page=PAGES - 1)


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
    """The first layer's values, which depend on the layout alone, are the reference's."""
    return await _compare(worker, layers=1, parts=[1], tolerance=_ROUNDING)


@RULES.add("describe", "frames", "page-layout")
async def page_rope(worker: WorkerUnderTest) -> str:
    """The first layer's keys are the reference's: after RoPE, with its pairing, and unscaled."""
    return await _compare(worker, layers=1, parts=[0], tolerance=_ROUNDING)


@RULES.add("describe", "frames", "page-layout", "page-rope")
async def page_values(worker: WorkerUnderTest) -> str:
    """Every layer's keys and values are the reference's."""
    return await _compare(worker, layers=worker.model.layers, parts=[0, 1], tolerance=KV_TOLERANCE)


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
        error = relative_errors(joined_kv(pages), kv).max()
        require(error <= _ROUNDING, f"its {right} pages differ from its {own} pages by {error:.1%}")


@RULES.add("describe", "frames")
async def prefix_cache(worker: WorkerUnderTest) -> None:
    """A call that extends an earlier one gives the same pages, and no tenant hits another's."""
    tenant = new_tenant()
    whole = joined_kv(await worker.prefill())
    first = await worker.prefill(tenant=tenant, tokens=worker.prompt[:PAGE_TOKENS])
    require(not first[0].frames[0].cached, "a new tenant's page is marked as cached")
    rest = joined_kv(await worker.prefill(tenant=tenant, first_page=1))
    error = relative_errors(rest, whole[:, :, :, PAGE_TOKENS:]).max()
    message = f"pages after first_page differ by {error:.1%} from those of one whole call"
    require(error <= KV_TOLERANCE, message)


@RULES.add("describe", "frames", "page-values")
async def flex(worker: WorkerUnderTest) -> None:
    """A flex call gives the same pages as any other."""
    flexible, plain = await worker.prefill(flex=True), await worker.prefill()
    error = relative_errors(joined_kv(flexible), joined_kv(plain)).max()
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
        ("first_page past the end", {"first_page": PAGES}, "INVALID_ARGUMENT"),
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
    tokens = worker.random_tokens(pages * PAGE_TOKENS, seed=1)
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


async def _compare(worker: WorkerUnderTest, layers: int, parts: list[int], tolerance: float) -> str:
    kv, reference = joined_kv(await worker.prefill()), await worker.reference_kv()
    errors = relative_errors(kv, reference)[:layers, parts]
    if errors.max() <= tolerance:
        return f"off by {errors.max():.2%} at most"
    layer, part, head = np.argwhere(errors > tolerance)[0]
    require(np.isfinite(kv[layer]).all(), f"layer {layer} has numbers that are not finite")
    message = (
        f"the {('keys', 'values')[parts[part]]} of layer {layer}, KV head {head} "
        f"are off by {errors[layer, part, head]:.0%}, where {tolerance:.0%} is allowed"
    )
    faults = layout_faults(reference, worker.reference)
    fits = {name: relative_errors(kv, wrong)[:layers].max() for name, wrong in faults}
    best = min(fits, key=fits.__getitem__)
    raise ViolationError(f"{message}: {best}" if fits[best] <= tolerance else message)
