"""Real workers with warm and cold tiers: wherever a page has been, the answer is the same."""

import asyncio
import os
import resource
import shutil

import grpc
import pytest

from support.checkpoints import write_checkpoint
from support.processes import SMOL, running, worker
from support.sessions import new_tenant, random_prompt, session, short_keys_in
from tercet_core.settings.process import ModelSettings
from tercet_proto.keys import SHORT_KEY_BYTES, page_keys, root_key
from tercet_proto.transport import open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

PAGE = 8192
HOT = 16 * PAGE
MIB = 2**20
SAMPLED = {"temperature": 0.9, "seed": 5, "frequency_penalty": 0.3, "top_logprobs": 0}
PROMPT = random_prompt(200)


def tiers(kind, folder):
    cold = {"cold_bytes": 64 * MIB, "cold_dir": folder}
    return {"warm": {"warm_bytes": 64 * MIB}, "cold": cold, "both": {"warm_bytes": 3 * PAGE, **cold}}[kind]


@pytest.fixture(scope="module", params=["warm", "cold", "both"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def process(tiny, kind, tmp_path_factory):
    with running(worker("decode", [tiny], hot_bytes=HOT, **tiers(kind, tmp_path_factory.mktemp("kv")))) as (
        it,
    ):
        yield it


@pytest.fixture
async def tiered(process):
    async with session(process.address) as opened:
        yield opened


def with_disk(model, folder, role="decode", **settings):
    return worker(role, [model], **{"hot_bytes": HOT, **tiers("cold", folder), **settings})


async def push_down(opened, **fields):
    """Other work takes the whole hot tier."""
    for _ in range(2):
        await opened.generate(random_prompt(500), 1, **fields)


async def once(process, prompt=PROMPT, **fields):
    async with session(process.address) as opened:
        return await opened.generate(prompt, **{"tenant": "one", **fields})


def held(opened):
    keys = set()
    for update in opened.updates:
        keys = (keys | short_keys_in(update.cache.added)) - short_keys_in(update.cache.removed)
    return keys


def short_keys(opened, tenant, tokens):
    return {key[:SHORT_KEY_BYTES] for key in page_keys(root_key(opened.model.fingerprint, tenant), tokens)}


async def test_pages_come_back_for_their_tenant_alone(process, tiered):
    tenant = new_tenant()
    first = await tiered.generate(PROMPT, tenant=tenant, sampling=SAMPLED)
    await push_down(tiered)
    before = process.metric("tercet_kv_read_pages_total")
    other = await tiered.generate(PROMPT, sampling=SAMPLED)
    again = await tiered.generate(PROMPT, tenant=tenant, sampling=SAMPLED)
    assert first.answer == again.answer == other.answer
    assert (other.report.cached_tokens, again.report.cached_tokens) == (0, 192)
    assert process.metric("tercet_kv_read_pages_total") - before == 6


async def test_a_preempted_request_computes_only_its_last_page_again(process, tiered, decode):
    def counts():
        computed = process.metric("tercet_worker_tokens_total", kind="computed")
        return computed, process.metric("tercet_worker_preemptions_total")

    prompts, before = [random_prompt(100, seed) for seed in range(3)], counts()
    runs = await tiered.start_together(prompts, 380, sampling=SAMPLED)
    for prompt, run in zip(prompts, runs, strict=True):
        assert (await run.result()).answer == (await decode.generate(prompt, 380, sampling=SAMPLED)).answer
    computed, preemptions = (now - then for now, then in zip(counts(), before, strict=True))
    assert preemptions > 0
    assert computed <= 3 * 480 + 32 * preemptions


@pytest.mark.parametrize(("length", "more"), [(500, 80), (512, 3), (513, 40), (700, 68)])
async def test_a_flex_context_larger_than_the_hot_tier_gives_the_same_answer(tiered, decode, length, more):
    prompt, tenant = random_prompt(length), new_tenant()
    wanted = await decode.generate(prompt, more, sampling=SAMPLED)
    for cached in (0, (length - 1) // 32 * 32):
        run = await tiered.generate(prompt, more, flex=True, tenant=tenant, sampling=SAMPLED)
        assert (run.answer, run.report.cached_tokens) == (wanted.answer, cached)
    assert (await tiered.generate(prompt, more)).failure.code == pb.Failure.CODE_TOO_LONG


async def test_a_large_flex_context_is_handed_off_straight_to_the_lower_tiers(tiered, prefill, decode):
    prompt = random_prompt(700)
    run = await tiered.generate(prompt, 40, flex=True, prefill=prefill.peer)
    assert (run.answer, run.report.transferred_tokens) == ((await decode.generate(prompt, 40)).answer, 672)


async def test_a_flex_context_past_the_stated_limit_is_refused(tiered):
    run = await tiered.generate(random_prompt(tiered.model.max_flex_tokens), 1, flex=True)
    assert run.failure.code == pb.Failure.CODE_TOO_LONG


async def test_other_streams_and_a_second_large_context_run_beside_one(tiered, decode):
    jobs = [
        (random_prompt(600), True),
        (random_prompt(650), True),
        (PROMPT, False),
        (random_prompt(40), True),
    ]
    runs = await asyncio.gather(*(tiered.generate(prompt, 60, flex=flex) for prompt, flex in jobs))
    assert [run.answer for run in runs] == [(await decode.generate(prompt, 60)).answer for prompt, _ in jobs]
    await tiered.until_empty()


async def test_the_real_model_decodes_four_times_its_hot_tier(tmp_path):
    prompt, page = random_prompt(500, vocabulary=40_000), 737_280
    small = with_disk(SMOL, tmp_path, hot_bytes=4 * page, warm_bytes=4 * page)
    with running(small, worker("decode")) as (_, large):
        run, wanted = await asyncio.gather(
            *(once(it, prompt, max_tokens=20, flex=True) for it in (small, large))
        )
        assert run.answer == wanted.answer
        assert small.metric("tercet_worker_flex_tokens_total", kv="overflow") == 519


async def test_a_large_context_outlives_the_loss_of_its_pages(tiny, decode, tmp_path):
    prompt = random_prompt(600)
    with running(with_disk(tiny, tmp_path)) as (process,):
        async with session(process.address) as opened:
            run = await opened.start(prompt, 160, flex=True)
            await run.began.wait()
            shutil.rmtree(tmp_path / "pages", ignore_errors=True)
            assert (await run.result()).answer == (await decode.generate(prompt, 160)).answer


async def test_a_clean_stop_keeps_pages_for_the_same_tenant_and_weights(tmp_path):
    model = ModelSettings(name="tiny", source=str(write_checkpoint(tmp_path / "model")))
    with running(with_disk(model, tmp_path / "kv", warm_bytes=MIB)) as (process,):
        first = await once(process)
        async with session(process.address) as opened:
            await push_down(opened)
        hot = await once(process, random_prompt(100))
        assert process.metric("tercet_kv_written_pages_total", tier="cold") == 0
        assert process.stop() == 0
        process.start().wait_ready()
        for earlier, prompt, cached in ((first, PROMPT, 192), (hot, random_prompt(100), 96)):
            again = await once(process, prompt)
            assert (again.answer, again.report.cached_tokens) == (earlier.answer, cached)
        assert (await once(process, tenant="two")).report.cached_tokens == 0
        process.kill()
        write_checkpoint(tmp_path / "model", seed=1)
        process.start().wait_ready()
        assert (await once(process)).report.cached_tokens == 0


async def test_harmed_entries_are_counted_misses(tiny, tmp_path):
    harms = {
        "missing": os.remove,
        "damaged": lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"),
        "foreign": lambda path: path.write_bytes(bytes(9000)),
    }
    with running(with_disk(tiny, tmp_path)) as (process,):
        async with session(process.address) as opened:
            for cause, harm in harms.items():
                first = await opened.generate(PROMPT, tenant=cause)
                await push_down(opened)
                harm(
                    tmp_path / "pages" / page_keys(root_key(opened.model.fingerprint, cause), PROMPT)[2].hex()
                )
                again = await opened.generate(PROMPT, tenant=cause)
                assert (again.answer, again.report.cached_tokens) == (first.answer, 64)
                assert process.metric("tercet_kv_misses_total", cause=cause) == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
async def test_a_disk_that_takes_nothing_fails_no_ordinary_request(tiny, tmp_path):
    with running(with_disk(tiny, tmp_path)) as (process,):
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (PAGE, PAGE))
        async with session(process.address) as opened:
            first = await opened.generate(PROMPT, tenant="one")
            await push_down(opened)
            again = await opened.generate(PROMPT, tenant="one")
            large = await opened.generate(random_prompt(600), flex=True)
        assert (again.answer, again.report.cached_tokens) == (first.answer, 0)
        assert "the tiers below cannot keep it" in large.failure.message
        assert process.metric("tercet_kv_dropped_pages_total", cause="disk") > 0
        assert process.stop() == 0


async def test_prefill_restores_pages_instead_of_computing_them(tiny, tmp_path):
    with running(with_disk(tiny, tmp_path, "prefill"), worker("decode", [tiny], hot_bytes=HOT)) as both:
        async with session(both[0].address) as prefill, session(both[1].address) as decode:
            first = await decode.generate(PROMPT, tenant="one", prefill=prefill.peer)
            await push_down(decode, prefill=prefill.peer)
            before = both[0].metric("tercet_worker_tokens_total", kind="computed")
            again = await decode.generate(PROMPT, tenant="one", prefill=prefill.peer)
        assert both[0].metric("tercet_worker_tokens_total", kind="computed") == before
    assert (again.answer, again.report.cached_tokens) == (first.answer, 192)


async def test_every_session_hears_what_is_held_and_what_is_dropped(tiny):
    with running(worker("decode", [tiny], hot_bytes=HOT, warm_bytes=32 * PAGE)) as (process,):
        async with session(process.address) as early:
            keys = short_keys(early, "one", PROMPT)
            await early.generate(PROMPT, tenant="one")
            await push_down(early)
            async with session(process.address) as late:
                await late.until(lambda _: held(late) == held(early) >= keys)
                await push_down(early)
                await late.until(lambda _: held(late) == held(early) and not held(late) & keys)
                assert 32 < len(held(late)) <= 48


@pytest.mark.parametrize("through_prefill", [False, True])
async def test_a_later_turn_fetches_the_earlier_answer(tiered, prefill, decode, through_prefill):
    tenant = new_tenant()
    first = await tiered.generate(PROMPT, 130, tenant=tenant)
    await push_down(tiered)
    prompt = PROMPT + first.tokens + random_prompt(100)
    fields = {
        "source": {"peer": tiered.peer, "pages": 10},
        "prefill": prefill.peer if through_prefill else None,
    }
    later, stranger = (
        await decode.generate(prompt, tenant=tenant, **fields),
        await decode.generate(prompt, **fields),
    )
    assert later.answer == stranger.answer
    assert (later.report.cached_tokens, stranger.report.cached_tokens) == (320, 0)


@pytest.mark.parametrize(
    ("peer", "pages", "cached"),
    [
        ({}, 1000, 96),
        ({"instance": "replaced"}, 3, 0),
        ({"address": "127.0.0.1:1"}, 3, 0),
        ({"address": ""}, 3, 0),
    ],
)
async def test_a_wrong_hint_changes_no_token(prefill, decode, tiny, peer, pages, cached):
    tenant = new_tenant()
    request = pb.PrefillRequest(
        instance=prefill.peer.instance,
        fingerprint=prefill.model.fingerprint,
        tenant=tenant,
        tokens=PROMPT[:96],
        formats=prefill.model.kv_formats,
    )
    async with open_channel(prefill.peer.address) as channel:
        call = WorkerStub(channel).Prefill(request)
        assert [frame async for frame in call]
        assert await call.code() == grpc.StatusCode.OK
    source = {
        "peer": {"address": prefill.peer.address, "instance": prefill.peer.instance} | peer,
        "pages": pages,
    }
    run = await decode.generate(PROMPT, tenant=tenant, source=source)
    assert (run.answer, run.report.cached_tokens) == ((await decode.generate(PROMPT)).answer, cached)
