"""Real workers under `profile: speed`, against one that does not speculate."""

import asyncio
import math
import random
from itertools import chain

import pytest

from support.checkpoints import write_checkpoint
from support.processes import running, worker
from support.sessions import session
from tercet_core.settings.process import ModelSettings
from tercet_proto.v1 import worker_pb2 as pb

CONTEXT = 256
PAGE_BYTES = 2 * 2 * 2 * 32 * 16 * 2
DRAFTS = "tercet_worker_draft_tokens_total"
PREEMPTIONS = "tercet_worker_preemptions_total"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("short"), max_position_embeddings=CONTEXT)
    return ModelSettings(name="short", source=str(folder))


@pytest.fixture(scope="module")
def pair(model):
    speedy = worker("decode", [model], profile="speed", hot_bytes=12 * PAGE_BYTES)
    with running(worker("decode", [model]), speedy) as both:
        yield both


def request(seed):
    """One token is favoured, so that most drafts are right and some are not. Rarer ones may stop it."""
    chance = random.Random(seed)
    prompt = chance.choices([5, 5, 5, 6, 7], k=chance.choice([1, 30, 31, 32, 33, 100]))
    sampling = {
        "seed": seed,
        "temperature": chance.choice([0, 1, 2]),
        "top_logprobs": 2,
        "logit_bias": {5: 106, 6: 100, 7: 98},
        **chance.choice([{}, {"top_p": 0.99}, {"frequency_penalty": 0.1}, {"presence_penalty": 2}]),
        **chance.choice([{}, {}, {"repetition_penalty": 1.01}]),
    }
    return {
        "prompt": prompt,
        "max_tokens": chance.choice([2, 37, 64, CONTEXT - len(prompt)]),
        "stop_tokens": chance.choice([[], [], [7]]),
        "sampling": sampling,
        "tpot_seconds": 60,
    }


def heard(run):
    assert run.failure is None
    return run.tokens, run.logprobs, run.finish


async def test_answers_are_the_same_to_the_bit(pair):
    async with session(pair[0].address) as plain, session(pair[1].address) as speedy:
        # Whether a crowd outgrows the pages depends on timing, so more come until one has.
        more = ((first, 16) for first in range(60, 400, 20) if not pair[1].metric(PREEMPTIONS))
        for first, count in chain(((seed, 1) for seed in range(20)), [(20, 8), (30, 8), (40, 16)], more):
            requests = [request(seed) for seed in range(first, first + count)]
            expected = await asyncio.gather(*(plain.generate(**it) for it in requests))
            runs = await asyncio.gather(*(speedy.generate(**it, tenant="kept") for it in requests))
            assert [*map(heard, runs)] == [*map(heard, expected)]
            for fields, run in zip(requests, runs, strict=True):  # It resumes from pages that drafts filled.
                if run.finish == pb.FINISH_LENGTH:
                    last = await speedy.generate(**fields, tenant="kept", output=run.tokens[:-1])
                    assert (last.tokens, last.logprobs) == (run.tokens[-1:], run.logprobs[-1:])
        await speedy.until_empty()
    assert 100 < pair[1].metric(DRAFTS, kind="accepted") < pair[1].metric(DRAFTS, kind="drafted")
    assert pair[1].metric(PREEMPTIONS) > 0
    assert pair[0].metric(DRAFTS) == 0


async def test_sequences_beyond_the_cap_show_as_waiting_and_are_served(model):
    with running(worker("decode", [model], profile="speed", hot_bytes=400 * PAGE_BYTES)) as (process,):
        async with session(process.address) as opened:
            runs = await opened.start_together([[5]] * 200, 30, tpot_seconds=1e-9)
            assert [len((await run.result()).tokens) for run in runs] == [30] * 200
            # Where the cap settles depends on this machine's timing, but it starts low on any.
            assert any(0 < update.load.running < update.load.waiting for update in opened.updates)


@pytest.mark.parametrize("tpot", [0, -1, math.nan, math.inf, 1e-45, 3e38])
async def test_any_target_gives_the_same_answers(pair, tpot):
    fields = request(0) | {"max_tokens": 40, "tpot_seconds": tpot}
    async with session(pair[0].address) as plain, session(pair[1].address) as speedy:
        expected = heard(await plain.generate(**fields))
        runs = await asyncio.gather(*(speedy.generate(**fields) for _ in range(3)))
    assert [*map(heard, runs)] == [expected] * 3


async def test_drafts_work_on_torch(model):
    fields = {"prompt": [5, 6, 5, 5], "max_tokens": 150, "tpot_seconds": 60}
    fields["sampling"] = {"temperature": 2, "logit_bias": {5: 106, 6: 100}, "top_logprobs": 0}
    options = {"backend": "torch", "kv_format": "f32"}
    with running(worker("decode", [model], profile="speed", **options)) as (process,):
        async with session(process.address) as opened:
            run = await opened.generate(**fields)
            assert process.metric(DRAFTS, kind="accepted") > 20
            for at in range(0, 150, 3):  # One token more leaves no room for a draft.
                alone = await opened.generate(**fields | {"max_tokens": at + 1}, output=run.tokens[:at])
                assert alone.tokens == run.tokens[at : at + 1]
                assert alone.logprobs[0].logprob == pytest.approx(run.logprobs[at].logprob, abs=1e-3)
