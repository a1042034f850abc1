"""What a worker sends stays within what gRPC lets its caller receive."""

import grpc
import pytest

from support.processes import worker
from support.sessions import random_prompt
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.transport import MAX_MESSAGE_BYTES, open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub
from workers.service.test_lifecycle import hindered


async def test_a_backlog_of_events_that_no_message_could_hold_arrives_whole(decode):
    """Refusals are the quickest way to a backlog. Each quotes the name, at four bytes a character."""
    runs = await decode.start_together([[5]] * 4000, model="\x01" * 1200)
    await decode.until(lambda _: runs[-1].failure, seconds=10)
    assert sum(run.failure.ByteSize() for run in runs) > MAX_MESSAGE_BYTES


@pytest.mark.parametrize("character", ["a", "\N{ROCKET}"])
async def test_a_long_error_keeps_its_status_and_its_beginning(tiny, character):
    """A status's text travels as metadata, percent-encoded."""

    def fail():
        raise RuntimeError("out of memory " + character * 20_000)

    process = worker("prefill", [tiny])
    async with hindered(process, fail) as (prefill, _), open_channel(process.address) as channel:
        request = pb.PrefillRequest(
            instance=prefill.info.instance,
            fingerprint=prefill.model.fingerprint,
            tokens=random_prompt(PAGE_TOKENS),
            formats=prefill.model.kv_formats,
        )
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            [frame async for frame in WorkerStub(channel).Prefill(request)]
    assert caught.value.code() == grpc.StatusCode.INTERNAL
    assert "out of memory" in caught.value.details()
