"""The 8-bit wire format between real workers."""

import pytest

from support.processes import running, worker
from support.sessions import random_prompt, session
from tercet_proto.kv_spec import KvSpec

PROMPT = random_prompt(100)


@pytest.fixture(scope="module")
def lossy(tiny):
    with running(*(worker(role, [tiny], wire_format="int8") for role in ("prefill", "decode"))) as both:
        yield both


async def test_workers_that_both_opted_in_send_fewer_bytes_and_answer_nearly_the_same(lossy):
    async with session(lossy[0].address) as prefill, session(lossy[1].address) as decode:
        local = await decode.generate(PROMPT, 1)
        handed = await decode.generate(PROMPT, 1, prefill=prefill.peer)
    assert handed.report.transferred_tokens == 96
    assert 0 < abs(handed.logprobs[0].logprob - local.logprobs[0].logprob) < 0.1
    assert lossy[1].metric("tercet_handoff_bytes_total") == 3 * KvSpec.of(decode.model).page_bytes("int8")


async def test_workers_of_which_one_opted_in_exchange_nothing(lossy, prefill, decode):
    async with session(lossy[0].address) as lossy_prefill, session(lossy[1].address) as lossy_decode:
        for sender, receiver in ((lossy_prefill, decode), (prefill, lossy_decode)):
            assert sender.model.fingerprint != receiver.model.fingerprint
            run = await receiver.generate(PROMPT, 1, prefill=sender.peer)
            assert (run.report.transferred_tokens, len(run.tokens)) == (0, 1)
