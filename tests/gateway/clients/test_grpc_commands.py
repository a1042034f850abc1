from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.harness import gateway_inside, tokens
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.clients.grpc.client import BATCH_BYTES, CommandBatcher
from tercet_proto.v1 import worker_pb2 as pb


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(sizes=st.lists(st.sampled_from([0, 10, BATCH_BYTES // 3, 2 * BATCH_BYTES]), min_size=1, max_size=9))
async def test_batches_keep_the_order_and_stay_small(sizes):
    commands, starts, cancels, batches = CommandBatcher(), [], [], 0
    for number, size in enumerate(sizes):
        commands.add(pb.Command(starts=[pb.Start(id=number, tenant="a" * size)]))
        commands.add(pb.Command(cancels=[number]))
    while len(cancels) < len(sizes):
        batch = await commands.take()
        batches += 1
        starts += [start.id for start in batch.starts]
        cancels += batch.cancels
        assert set(cancels) <= set(starts)
        assert batch.ByteSize() <= BATCH_BYTES or len(batch.starts) + len(batch.cancels) == 1
    assert starts == cancels == list(range(len(sizes)))
    assert batches == 1 or sum(sizes) > BATCH_BYTES // 2


async def test_a_start_that_no_message_can_hold_fails_alone(monkeypatch):
    """gRPC would end the whole session for it, on each worker that it was tried on."""
    monkeypatch.setattr("tercet_gateway.clients.grpc.client.MAX_MESSAGE_BYTES", 500)
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as front:
        await front.ready()
        other = front.complete([1])
        running = await decode.next_start()
        assert (await front.complete(tokens(400, 0))).json()["error"]["code"] == "context_length_exceeded"
        decode.send(running, tokens=[100], finish="FINISH_LENGTH")
        assert (await other).json()["timings"]["migrations"] == 0
        assert decode.starts.empty()
