"""Rules for a decode worker's side of a handoff. The suite plays the gateway and the prefill worker.

A worker that ignored the pages and computed the prompt itself would answer correctly too. So it gets a decoy
prompt, with the real prompt's pages under the decoy's keys. Only by using them can it give the real answer.
"""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
import numpy as np

from tercet.conform.errors import ViolationError, require
from tercet.conform.expected import with_cause
from tercet.conform.pages import encode_frames
from tercet.conform.peer import PeerScript
from tercet.conform.rules.base import RuleList
from tercet.conform.session import new_tenant
from tercet.conform.tolerances import LOGPROB_TOLERANCE
from tercet.conform.worker import WorkerUnderTest
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.transport import SILENCE_SECONDS
from tercet_proto.v1 import worker_pb2 as pb

RULES = RuleList()

_CALLS = ("describe", "events", "handoff-call")
_DAMAGES = ("a flipped bit", "another tenant's key", "pages out of order", "a wrong offset", "a bad format")
_REFUSALS = ("FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE", "UNIMPLEMENTED")
_STATUSES = (*_REFUSALS, "INTERNAL", "UNAVAILABLE")


@RULES.add("describe", "events")
async def handoff_call(worker: WorkerUnderTest) -> None:
    """It asks the named peer for the first (n - 1) // 32 pages, in formats that it lists."""
    async with worker.session() as session:
        for length in (len(worker.expected.paged) + 1, len(worker.expected.paged)):
            pages = (length - 1) // PAGE_TOKENS
            script = PeerScript(status=grpc.StatusCode.UNAVAILABLE)
            run = await session.start(
                prompt=worker.expected.prompt[:length], prefill=worker.peer.register(script)
            )
            await session.until(lambda: run.ending)  # noqa: B023
            if (request := script.request) is None:
                raise ViolationError(
                    f"no call with the peer's instance came to {worker.peer.address}; "
                    "if the worker cannot reach that address, give --dial"
                )
            require(request.fingerprint == worker.model.fingerprint, "the fingerprint is not its model's")
            require(request.tenant == run.start.tenant, "the tenant is not the Start's")
            right = list(request.tokens) == worker.expected.prompt[: pages * PAGE_TOKENS]
            require(right, f"for {length} tokens it did not send the first {pages * PAGE_TOKENS}")
            require(request.first_page == 0, f"first_page is {request.first_page} for a new tenant")
            listed = request.formats and set(request.formats) <= set(worker.model.kv_formats)
            require(listed, "formats is empty, or has one that kv_formats lacks")


@RULES.add(*_CALLS)
async def handoff_pages(worker: WorkerUnderTest) -> None:
    """It accepts pages with the right keys, however they are cut into frames, and reports them."""
    kv = await worker.expected.kv()
    async with worker.session() as session, worker.no_leaks("a handoff's sequence finished"):
        count = (await worker.run_on_pages(session, kv)).report.transferred_tokens
        require(count == kv.tokens, f"it reports {count} transferred tokens, not {kv.tokens}")


@RULES.add(*_CALLS, "answers")
async def handoff_values(worker: WorkerUnderTest) -> str:
    """It answers from the pages that it was sent, read with the protocol's layout and RoPE."""
    kv = await worker.expected.kv()
    async with worker.session() as session:
        run = await worker.run_on_pages(session, kv)
        if (error := await worker.expected.logprob_error(run)) <= LOGPROB_TOLERANCE:
            return f"logprobs are off by {error:.3f}"
        message = f"logprobs are off by {error:.2f}, where {LOGPROB_TOLERANCE} is allowed"
        blank = await worker.run_on_pages(session, kv.map(np.zeros_like))
        alike = np.allclose(blank.logprobs[0].top_logprobs, run.logprobs[0].top_logprobs, atol=0.01)
        require(not alike, f"{message}: it answers the same whatever the pages hold")
        fits = {
            name: await worker.expected.logprob_error(await worker.run_on_pages(session, wrong))
            for name, wrong in await worker.expected.layout_faults()
        }
    raise ViolationError(with_cause(message, fits, LOGPROB_TOLERANCE))


@RULES.add(*_CALLS, "answers", "handoff-values")
async def handoff_formats(worker: WorkerUnderTest) -> str:
    """It reads each format that it lists."""
    kv = await worker.expected.kv()
    async with worker.session() as session:
        for name in worker.formats:
            error = await worker.expected.logprob_error(await worker.run_on_pages(session, kv, name))
            require(error <= LOGPROB_TOLERANCE, f"with pages in {name}, logprobs are off by {error:.2f}")
    return ", ".join(worker.formats)


@RULES.add(*_CALLS, "answers", "handoff-values")
async def handoff_checksums(worker: WorkerUnderTest) -> None:
    """It uses no page that is damaged, out of order, keyed for another tenant, or in an unwanted format."""
    kv, own = await worker.expected.kv(), worker.formats[0]
    spoiled = kv.map(lambda part: np.concatenate([part[:, :PAGE_TOKENS], -4 * part[:, PAGE_TOKENS:]], axis=1))
    cases: dict[str, tuple[str, PeerScript]] = {}
    for case in _DAMAGES:
        tenant = new_tenant()
        first, second, third, *_ = encode_frames(worker.page_keys(tenant), spoiled, own)
        if case == "a flipped bit":
            second[0].data = bytes([second[0].data[0] ^ 1]) + second[0].data[1:]
        elif case == "another tenant's key":
            second = encode_frames(worker.page_keys(new_tenant()), spoiled, own)[1]
        elif case == "pages out of order":
            second, third = third, second
        elif case == "a wrong offset":
            second[0].offset = 2**32 - 1
        elif "int8" not in worker.formats:
            second = encode_frames(worker.page_keys(tenant), spoiled, "int8")[1]
        else:
            second[0].format = pb.KV_FORMAT_UNSPECIFIED
        cases[case] = tenant, PeerScript([*first, *second, *third])
    await _require_recovery(worker, cases)


@RULES.add(*_CALLS, "answers", "handoff-values")
async def handoff_errors(worker: WorkerUnderTest) -> None:
    """After each error in the protocol's table it keeps the pages that arrived and computes the rest."""
    kv = await worker.expected.kv()
    endings: dict[str, dict[str, Any]] = {name: {"status": grpc.StatusCode[name]} for name in _STATUSES}
    endings |= {"OK too early": {}, "silence": {"hold": True, "heartbeats": False}}
    cases = {}
    for case, ending in endings.items():
        tenant = new_tenant()
        first, second, *_ = encode_frames(worker.page_keys(tenant), kv, worker.formats[0])
        cases[case] = tenant, PeerScript([*first, *second[:1]], **ending)
    await _require_recovery(worker, cases)


@RULES.add(*_CALLS, "leaks")
async def handoff_cancellation(worker: WorkerUnderTest) -> None:
    """Cancelling a sequence that waits for pages cancels its Prefill call and frees what it reserved."""
    script = PeerScript(hold=True)
    async with worker.session() as session, worker.no_leaks("a cancel during a handoff"):
        run = await session.start(prompt=worker.expected.prompt, prefill=worker.peer.register(script))
        await session.until(lambda: script.request or run.ending)
        require(not run.ending, f"the sequence ended with {run.ending} while its peer sent heartbeats")
        await session.call.write(pb.Command(cancels=[run.start.id]))
        with suppress(TimeoutError):
            await asyncio.wait_for(script.ended.wait(), SILENCE_SECONDS)
        require(script.ended.is_set(), f"the call was still open {SILENCE_SECONDS:.0f} s after the cancel")


async def _require_recovery(worker: WorkerUnderTest, cases: dict[str, tuple[str, PeerScript]]) -> None:
    """Each case is a tenant, and a script of which only the first page is good."""
    wrong = []
    async with worker.session() as session:
        for case, (tenant, script) in cases.items():
            handoff = {"tenant": tenant, "prefill": worker.peer.register(script)}
            try:
                run = await session.generate(**worker.expected.scored(), **handoff)
                count, error = run.report.transferred_tokens, await worker.expected.logprob_error(run)
                require(count == PAGE_TOKENS, f"it reports {count} transferred tokens, not {PAGE_TOKENS}")
                require(error <= LOGPROB_TOLERANCE, f"logprobs are off by {error:.2f}")
            except ViolationError as violation:
                wrong.append(f"after {case}, {violation}")
    require(not wrong, "; ".join(wrong))
