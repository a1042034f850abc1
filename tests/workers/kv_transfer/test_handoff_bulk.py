"""Setting up a bulk connection, and doing without one. Faults on an open one are with the other faults."""

import asyncio
import random
import socket
import time
from contextlib import asynccontextmanager

import grpc
import pytest
import uvloop

from support.processes import free_port, has_ipv6_loopback
from support.sessions import new_tenant, random_prompt
from tercet_proto.frames import MAX_FRAME_BYTES
from tercet_proto.transport import open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerServicer, WorkerStub, add_WorkerServicer_to_server
from tercet_workers.kv_transfer import bulk
from tercet_workers.kv_transfer.bulk_stream import BulkReceiver, FrameCipher

PROMPT = random_prompt(100)


@asynccontextmanager
async def offered(prefill, tokens=96):
    """A call to the real worker, and its offer."""
    request = pb.PrefillRequest(
        instance=prefill.peer.instance,
        fingerprint=prefill.model.fingerprint,
        tenant=new_tenant(),
        tokens=random_prompt(tokens),
        formats=[pb.KV_FORMAT_BF16],
        bulk=True,
    )
    async with open_channel(prefill.peer.address) as channel, asyncio.timeout(30):
        call = WorkerStub(channel).Prefill(request)
        yield call, (await call.read()).bulk_offer


async def receive(receiver):
    """The next frame, or None once the connection has ended."""
    while (message := receiver.read_now()) is None and not receiver.ended:
        await receiver.wait_for_data()
    return message


async def pages_on(connection):
    frames, receiver = [], BulkReceiver(connection, b"")
    with connection:
        while (message := await receive(receiver)) is not None:
            frames.append(pb.KvFrame.FromString(bytes(message)))
    return [frame.page for frame in frames if frame.data]


async def pages_of(call):
    frames = []
    while (frame := await call.read()) is not grpc.aio.EOF:
        frames.append(frame)
    return [frame.page for frame in frames if frame.data]


@asynccontextmanager
async def proxy(prefill, **changes):
    """Yields a peer that passes calls on with a changed offer, and a list of each call's two bulk fields."""
    calls = []

    class Proxy(WorkerServicer):
        async def Prefill(self, request, context):
            calls.append(seen := {"asked": request.bulk, "taken": False})
            async with open_channel(prefill.peer.address) as channel:
                async for frame in WorkerStub(channel).Prefill(request):
                    seen["taken"] |= frame.bulk_taken
                    for name, value in changes.items() if frame.HasField("bulk_offer") else ():
                        setattr(frame.bulk_offer, name, value)
                    yield frame

    server = grpc.aio.server()
    add_WorkerServicer_to_server(Proxy(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield pb.Peer(address=f"127.0.0.1:{port}", instance=prefill.peer.instance), calls
    finally:
        await server.stop(0)


@pytest.mark.parametrize(
    ("listens", "address"), [("0.0.0.0", "127.0.0.1:1"), ("0.0.0.0", "[::1]:1"), ("::1", "[::1]:1")]
)
@pytest.mark.parametrize("encrypts", [False, True])
async def test_frames_of_any_size_arrive_whole_over_either_ip_version(listens, address, encrypts):
    if "::" in address and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6")
    sent = [
        random.Random(at).randbytes(size)
        for at, size in enumerate((0, 1, *[MAX_FRAME_BYTES] * 16, 0, 70_000))
    ]
    listener, call = bulk.BulkListener(listens, encrypts=encrypts), asyncio.Queue()

    async def send():
        async with listener.offer(call.put) as write:
            for message in sent:
                await write(message)

    sending = asyncio.create_task(send())
    offer = pb.KvFrame.FromString(await call.get()).bulk_offer
    read = FrameCipher(offer.key).decrypt if encrypts else bytes
    with await bulk.connect(address, offer) as connection:
        receiver = BulkReceiver(connection, b"")
        await asyncio.sleep(0.05)  # So that the kernel's buffers fill.
        assert [read(await receive(receiver)) for _ in sent] == sent
        assert await receive(receiver) is None
    await sending
    listener.close()


@pytest.mark.parametrize("seed", range(6))
def test_frames_stay_in_order_when_threads_and_the_loop_take_turns_and_stall(seed):
    draw = random.Random(seed)
    sent = [draw.randbytes(draw.choice([0, 3, 5000, 300_000, MAX_FRAME_BYTES])) for _ in range(80)]

    async def send(listener, call):
        async with listener.offer(call.put) as sender:
            for message in sent:
                if draw.random() < 0.3:
                    await sender(message)
                else:
                    await asyncio.to_thread(sender.send_now, [message], time.monotonic() + 0.003)
                    await sender.flush()

    async def both():
        listener, call, received = bulk.BulkListener("127.0.0.1", encrypts=seed % 2), asyncio.Queue(), []
        sending = asyncio.create_task(send(listener, call))
        offer = pb.KvFrame.FromString(await call.get()).bulk_offer
        with await bulk.connect("127.0.0.1:1", offer) as connection:
            receiver = BulkReceiver(connection, offer.key)
            while not receiver.ended:
                await asyncio.sleep(draw.choice([0, 0, 0.01]))
                message = await asyncio.to_thread(receiver.read_now, time.monotonic() + draw.choice([0, 1]))
                received += [] if message is None else [bytes(message)]
        await sending
        listener.close()
        return received

    assert uvloop.run(both()) == sent


def test_a_stalled_peer_does_not_keep_the_copy_thread_and_a_closed_end_reads_nothing():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    receiver = BulkReceiver(ours, b"")
    with theirs:
        theirs.send((5).to_bytes(4, "little") + b"ab")
        assert (receiver.read_now(deadline=float("inf")), receiver.ended) == (None, False)
        theirs.send(b"cde" + (1).to_bytes(4, "little") + b"f")
        assert receiver.read_now() == b"abcde"
        receiver.close()
        assert (receiver.read_now(), receiver.ended) == (None, True)


async def test_a_secret_opens_one_connection_and_no_other_does(prefill):
    async with offered(prefill) as (call, offer):
        guess = pb.BulkOffer(port=offer.port, secret=bytes(16))
        wrong, right, again = [await bulk.connect(prefill.peer.address, it) for it in (guess, offer, offer)]
        assert (await call.read()).bulk_taken
        assert [await pages_on(it) for it in (wrong, right, again)] == [[], [0, 1, 2], []]
        assert await pages_of(call) == []


async def test_an_offer_that_is_not_taken_in_time_expires(prefill):
    async with offered(prefill) as (call, offer):
        reader, silent = await asyncio.open_connection("127.0.0.1", offer.port)
        assert not (await call.read()).bulk_taken
        assert await pages_on(await bulk.connect(prefill.peer.address, offer)) == []
        assert await pages_of(call) == [0, 1, 2]
        assert await reader.read() == b""
        silent.close()


async def test_the_connection_ends_with_the_call(prefill):
    async with offered(prefill, 8192) as (call, offer):
        connection = await bulk.connect(prefill.peer.address, offer)
        assert (await call.read()).bulk_taken
        call.cancel()
        assert len(await pages_on(connection)) < 256
    await prefill.until_empty()


async def test_the_call_ends_with_the_connection(workers, prefill):
    async with offered(prefill, 8192) as (call, offer):
        with await bulk.connect(prefill.peer.address, offer):
            assert (await call.read()).bulk_taken
        assert await call.code() == grpc.StatusCode.UNAVAILABLE
    await prefill.until_empty()
    assert "Traceback" not in workers[0].log()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_decode_takes_every_offer(prefill, decode, host):
    async with proxy(prefill) as (peer, calls):
        peer.address = peer.address.replace("127.0.0.1", host)
        runs = [await decode.generate(PROMPT, prefill=peer) for _ in range(2)]
    assert [run.report.transferred_tokens for run in runs] == [96, 96]
    assert calls == [{"asked": True, "taken": True}] * 2


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "swallowed"])
async def test_with_a_blocked_port_pages_come_on_the_call_and_decode_stops_asking(prefill, decode, listens):
    with socket.socket() as blocked:
        blocked.bind(("127.0.0.1", free_port()))
        if listens:
            blocked.listen()
        async with proxy(prefill, port=blocked.getsockname()[1]) as (peer, calls):
            runs = [await decode.generate(PROMPT, prefill=peer) for _ in range(2)]
    assert [run.report.transferred_tokens for run in runs] == [96, 96]
    assert calls == [{"asked": True, "taken": False}, {"asked": False, "taken": False}]
    assert runs[0].answer == (await decode.generate(PROMPT)).answer


@pytest.mark.parametrize("change", [{"port": 0}, {"port": 70_000}, {"secret": b"x" * 17}], ids=str)
async def test_a_malformed_offer_is_not_followed(workers, prefill, decode, change):
    before = workers[1].metric("tercet_handoff_failures_total", cause="corrupt")
    async with proxy(prefill, **change) as (peer, _):
        run = await decode.generate(PROMPT, prefill=peer)
    assert run.answer == (await decode.generate(PROMPT)).answer
    assert workers[1].metric("tercet_handoff_failures_total", cause="corrupt") == before + 1
