"""A handoff that goes wrong costs time only. A relay between the real workers provokes the faults."""

import asyncio
from contextlib import aclosing, asynccontextmanager, nullcontext

import grpc
import pytest

from support.checkpoints import write_checkpoint
from support.processes import free_port, running, worker
from support.sessions import new_tenant, random_prompt, session
from tercet_core.settings.process import ModelSettings
from tercet_proto.frames import WirePage, serialise_page
from tercet_proto.keys import page_keys, root_key
from tercet_proto.transport import open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerServicer, WorkerStub, add_WorkerServicer_to_server
from tercet_workers.kv_transfer.bulk import BulkListener

PROMPT = random_prompt(100)


@asynccontextmanager
async def relay(prefill, tamper, bulk=False):
    """Yields a peer whose frames are `tamper(request, frames of the real one)`."""
    listener = BulkListener("127.0.0.1")

    class Relay(WorkerServicer):
        async def Prefill(self, request, context):
            request.bulk = False
            async with open_channel(prefill.peer.address) as channel:
                frames = [frame async for frame in WorkerStub(channel).Prefill(request) if frame.data]

            async def on_call(message):
                await context.write(pb.KvFrame.FromString(message))

            async with (
                listener.offer(on_call) if bulk else nullcontext(on_call) as write,
                aclosing(tamper(request, frames)) as tampered,
            ):
                async for frame in tampered:
                    await write(frame.SerializeToString())

    server = grpc.aio.server()
    add_WorkerServicer_to_server(Relay(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield pb.Peer(address=f"127.0.0.1:{port}", instance=prefill.peer.instance)
    finally:
        await server.stop(0)
        listener.close()


async def flipped_bit(request, frames):
    frames[1].data = bytes([frames[1].data[0] ^ 1]) + frames[1].data[1:]
    for frame in frames:
        yield frame


async def swapped_pages(request, frames):
    frames[1].page, frames[2].page = 2, 1
    for number in (0, 2, 1):
        yield frames[number]


async def oversized(request, frames):
    yield frames[0]
    frames[1].data = bytes(2 << 20)
    yield frames[1]


async def ends_early(request, frames):
    yield frames[0]


async def fails(request, frames):
    yield frames[0]
    raise RuntimeError("provoked")


async def freezes(request, frames):
    yield frames[0]
    await asyncio.Event().wait()


@pytest.mark.parametrize("bulk", [False, True], ids=["grpc", "bulk"])
@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (flipped_bit, "corrupt"),
        (swapped_pages, "corrupt"),
        (oversized, "corrupt"),
        (ends_early, "corrupt"),
        (fails, "refused"),
        (freezes, "silent"),
    ],
)
async def test_decode_keeps_what_arrived_and_computes_the_rest(workers, prefill, decode, tamper, cause, bulk):
    before = workers[1].metric("tercet_handoff_failures_total", cause=cause)
    async with relay(prefill, tamper, bulk) as peer:
        run = await decode.generate(PROMPT, prefill=peer)
    assert run.answer == (await decode.generate(PROMPT)).answer
    assert run.report.transferred_tokens == 32
    assert workers[1].metric("tercet_handoff_failures_total", cause=cause) == before + 1


async def test_decode_really_uses_the_transferred_kv(prefill, decode):
    """Given another prompt's pages under valid checksums, it answers that other prompt."""
    other = random_prompt(96, seed=1)

    async def substitute(request, frames):
        keys = page_keys(root_key(request.fingerprint, request.tenant), request.tokens)
        request.tokens[:] = other
        async with open_channel(prefill.peer.address) as channel:
            async for frame in WorkerStub(channel).Prefill(request):
                for forged in serialise_page(WirePage(frame.page, "bf16", frame.data), keys[frame.page]):
                    yield pb.KvFrame.FromString(forged)

    async with relay(prefill, substitute) as peer:
        misled = await decode.generate(PROMPT, prefill=peer)
    assert misled.answer == (await decode.generate(other + PROMPT[96:])).answer
    assert misled.answer != (await decode.generate(PROMPT)).answer


@pytest.mark.parametrize("bulk", [False, True], ids=["grpc", "bulk"])
async def test_a_cancel_in_mid_transfer_ends_the_call_and_frees_the_reservation(prefill, decode, bulk):
    stalled, ended = asyncio.Event(), asyncio.Event()

    async def stall(request, frames):
        yield frames[0]
        stalled.set()
        try:
            while True:
                await asyncio.sleep(0.05)
                yield pb.KvFrame()
        finally:
            ended.set()

    async with relay(prefill, stall, bulk) as peer, asyncio.timeout(30):
        run = await decode.start(PROMPT, prefill=peer)
        await stalled.wait()
        await decode.until(lambda update: update.load.used_pages == 4)
        await decode.send(cancels=[run.id])
        await ended.wait()
    await decode.until_empty()
    assert not run.tokens


async def test_prefill_frees_the_pages_of_a_caller_that_leaves(prefill):
    request = pb.PrefillRequest(
        instance=prefill.peer.instance,
        fingerprint=prefill.model.fingerprint,
        tenant=new_tenant(),
        tokens=random_prompt(8192),
        formats=[pb.KV_FORMAT_BF16],
    )
    async with open_channel(prefill.peer.address) as channel:
        assert (await WorkerStub(channel).Prefill(request).read()).page == 0
    await prefill.until_empty()


async def test_an_unreachable_prefill_worker_is_done_without(workers, decode):
    run = await decode.generate(PROMPT, prefill=pb.Peer(address=f"127.0.0.1:{free_port()}", instance="gone"))
    assert run.answer == (await decode.generate(PROMPT)).answer
    assert workers[1].metric("tercet_handoff_failures_total", cause="unavailable") == 1


async def test_other_weights_of_the_same_shape_give_no_kv(tmp_path, decode):
    folder = write_checkpoint(tmp_path, seed=1, max_position_embeddings=8192)
    with running(worker("prefill", [ModelSettings(name="tiny", source=str(folder))])) as (process,):
        async with session(process.address) as stranger:
            run = await decode.generate(PROMPT, prefill=stranger.peer)
    assert run.report.transferred_tokens == 0
    assert run.answer == (await decode.generate(PROMPT)).answer


async def test_a_replacement_behind_the_same_address_is_used_at_once(tiny, decode):
    async def transferred(peer):
        return (await decode.generate(PROMPT, prefill=peer)).report.transferred_tokens

    with running(worker("prefill", [tiny])) as (process,):
        async with session(process.address) as old:
            assert await transferred(old.peer) == 96
        process.kill()
        assert await transferred(old.peer) == 0
        process.start().wait_ready()
        async with session(process.address) as new:
            assert await transferred(new.peer) == 96
            assert await transferred(old.peer) == 0
