"""Real prefill and decode processes: the answer does not depend on where the KV came from."""

import asyncio
import random

import pytest

from support.processes import SMOL, running, worker
from support.sessions import new_tenant, random_prompt, session
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.v1 import worker_pb2 as pb

SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "frequency_penalty": 0.3, "top_logprobs": 0}


def full_pages(length):
    return (length - 1) // PAGE_TOKENS * PAGE_TOKENS


@pytest.mark.parametrize("length", [1, 31, 32, 33, 63, 64, 65, 255, 256, 257, 513, 1025])
@pytest.mark.parametrize("sampling", [{"top_logprobs": 0}, SAMPLED], ids=["greedy", "sampled"])
async def test_handed_off_and_cached_runs_equal_a_run_on_decode_alone(prefill, decode, length, sampling):
    prompt, tenant = random_prompt(length), new_tenant()
    alone = await decode.generate(prompt, sampling=sampling)
    cold = await decode.generate(prompt, sampling=sampling, tenant=tenant, prefill=prefill.peer)
    warm = await decode.generate(prompt, sampling=sampling, tenant=tenant, prefill=prefill.peer)
    assert alone.answer == cold.answer == warm.answer
    assert (cold.report.cached_tokens, cold.report.transferred_tokens) == (0, full_pages(length))
    assert (warm.report.cached_tokens, warm.report.transferred_tokens) == (full_pages(length), 0)


async def test_decode_computes_only_the_tail_and_asks_only_for_what_it_lacks(workers, prefill, decode):
    def computed():
        return [process.metric("tercet_worker_tokens_total", kind="computed") for process in workers]

    prompt, tenant = random_prompt(200), new_tenant()
    await decode.generate(prompt[:70], 1, tenant=tenant, prefill=prefill.peer)
    before = computed()
    run = await decode.generate(prompt, 1, tenant=tenant, prefill=prefill.peer)
    assert [now - then for now, then in zip(computed(), before, strict=True)] == [128, 8]
    assert (run.report.cached_tokens, run.report.transferred_tokens) == (64, 128)


@pytest.mark.parametrize("name", ["tercet_handoff_bytes_total", "tercet_handoff_seconds_count"])
async def test_both_ends_count_every_handoff(workers, prefill, decode, name):
    before = [process.metric(name) for process in workers]
    await asyncio.gather(*(decode.generate(random_prompt(70), 1, prefill=prefill.peer) for _ in range(50)))
    sent, received = (process.metric(name) - then for process, then in zip(workers, before, strict=True))
    assert sent == received > 0


async def test_pages_that_prefill_had_count_as_cached_once(tiny, prefill, decode):
    prompt, tenant = random_prompt(100), new_tenant()
    await decode.generate(prompt, tenant=tenant, prefill=prefill.peer)
    with running(worker("decode", [tiny])) as (other,):
        async with session(other.address) as second:
            run = await second.generate(prompt, tenant=tenant, prefill=prefill.peer)
    assert (run.report.cached_tokens, run.report.transferred_tokens) == (96, 96)


async def test_the_first_token_obeys_limits_and_stops_like_any_other(prefill, decode):
    prompt = random_prompt(64)
    limited = await decode.generate(prompt, 1, prefill=prefill.peer)
    stopped = await decode.generate(prompt, 9, prefill=prefill.peer, stop_tokens=limited.tokens)
    assert (limited.finish, stopped.finish) == (pb.FINISH_LENGTH, pb.FINISH_STOP)
    assert limited.answer == stopped.answer
    assert len(limited.tokens) == len(limited.logprobs) == 1


@pytest.mark.parametrize("sent", [1, 24, 39])
async def test_a_resumed_sequence_goes_on_as_if_undisturbed(prefill, decode, sent):
    prompt = random_prompt(40)
    whole = await decode.generate(prompt, 40, sampling=SAMPLED)
    rest = await decode.generate(
        prompt, 40, sampling=SAMPLED, output=whole.tokens[:sent], prefill=prefill.peer
    )
    assert rest.tokens == whole.tokens[sent:]
    assert rest.report.transferred_tokens <= len(prompt)


async def test_when_pages_run_out_sequences_are_preempted_and_lose_nothing(tiny, prefill, decode):
    prompts = [random_prompt(40 + 17 * number) for number in range(10)]
    expected = [(await decode.generate(prompt, 150, sampling=SAMPLED)).answer for prompt in prompts]
    with running(worker("decode", [tiny], hot_bytes=16 * 8192)) as (small,):
        async with session(small.address) as crowded:
            runs = [await crowded.start(p, 150, sampling=SAMPLED, prefill=prefill.peer) for p in prompts]
            assert [(await run.result()).answer for run in runs] == expected
            await crowded.until_empty()
        assert small.metric("tercet_worker_preemptions_total") > 0


async def test_after_any_mix_of_finishes_and_cancels_no_page_is_held(prefill, decode):
    draw = random.Random(1)
    prompts = [random_prompt(length) for length in (20, 64, 300, 1500, 3000)]
    expected = [(await decode.generate(prompt, 20)).answer for prompt in prompts]

    async def request(number, tenant, start_delay, cancel_delay):
        await asyncio.sleep(start_delay)
        run = await decode.start(prompts[number], 20, tenant=tenant, prefill=prefill.peer)
        if cancel_delay is None:
            assert (await run.result()).answer == expected[number]
        else:
            await asyncio.sleep(cancel_delay)
            await decode.send(cancels=[run.id, run.id, 10**9])

    delays = [None, None, 0, 0.002, 0.02, 0.1]
    await asyncio.gather(
        *(
            request(draw.randrange(5), f"mix-{draw.randrange(9)}", draw.random(), draw.choice(delays))
            for _ in range(120)
        )
    )
    await asyncio.gather(prefill.until_empty(), decode.until_empty())


async def test_the_full_context_is_handed_off(prefill, decode):
    prompt = random_prompt(decode.model.max_tokens - 1)
    handed = await decode.generate(prompt, 1, prefill=prefill.peer)
    assert handed.report.transferred_tokens == full_pages(len(prompt))
    assert handed.answer == (await decode.generate(prompt, 1)).answer


async def test_the_real_model_hands_off_more_than_one_grpc_message_could_hold():
    with running(worker("prefill", [SMOL]), worker("decode", [SMOL])) as (first, second):
        async with session(first.address) as prefill, session(second.address) as decode:
            prompt = random_prompt(770, vocabulary=49152)
            handed, alone = await asyncio.gather(
                decode.generate(prompt, sampling=SAMPLED, prefill=prefill.peer),
                decode.generate(prompt, sampling=SAMPLED),
            )
        assert handed.answer == alone.answer
        assert second.metric("tercet_handoff_bytes_total") == 768 * 23040 > 16 << 20
