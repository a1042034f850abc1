"""Page copies on their own thread. Each test holds one up, and meanwhile competes for its pages."""

import asyncio
import dataclasses
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from support.scheduling import check_hot_tier
from support.sessions import Run, random_prompt
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_core.settings.process import WorkerSettings
from tercet_proto.frames import PageReader, WirePage, parse_frame
from tercet_proto.keys import page_keys, root_key
from tercet_proto.kv_spec import KvSpec
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_cache import manager
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.kv_transfer.bulk import BulkListener
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.kv_transfer.sender import PageSender
from tercet_workers.kv_transfer.writer import PageWriter
from tercet_workers.models import switcher
from tercet_workers.models.loading import load_models
from tercet_workers.scheduling.sequence import Sequence
from tercet_workers.service.decode import DecodeHandler
from tercet_workers.service.prefill import PrefillHandler

PAGE, HOT = 8192, 8
PROMPT = random_prompt(6 * 32 + 1)
OTHER = random_prompt(6 * 32 + 1, seed=1)
"""It does not fit in the hot tier without some of the pages of PROMPT."""


class Gated:
    """The real back end. Its copies wait while `gate` is closed, and the next `failures` imports raise."""

    def __init__(self, backend):
        self._backend, self.threads, self.failures = backend, set(), 0
        self.gate, self.entered = threading.Event(), threading.Event()
        self.rested, self.delay = threading.Event(), 0
        self.gate.set()

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def import_page(self, page, data):
        self._wait()
        if self.failures:
            self.failures -= 1
            raise RuntimeError("provoked")
        self._backend.import_page(page, data)

    def export_page(self, page):
        self._wait()
        return self._backend.export_page(page)

    def rest(self):
        self.rested.set()

    def _wait(self):
        self.threads.add(threading.current_thread())
        time.sleep(self.delay)
        if not self.gate.is_set():
            self.entered.set()
            self.gate.wait(60)


class Rig:
    def __init__(self, model, compute, warm, leased):
        sizes = {"hot_bytes": HOT * PAGE, "warm_bytes": warm * PAGE}
        settings = WorkerSettings(
            pool="test", role="decode", models=[model], port=1, metrics_port=2, threads=1, **sizes
        )
        (loaded,) = load_models(settings)
        self.info, self.backend, metrics = loaded.info, Gated(loaded.backend), WorkerMetrics("decode")
        self.store = OffloadStore(settings, metrics.cache, lambda key: None)
        loaded = dataclasses.replace(loaded, backend=self.backend)
        lease = switcher.ModelSwitcher([loaded], None, metrics.weights).leases[0] if leased else None
        self.engine = Engine(loaded, compute, self.store, metrics.model("tiny"), settings, lease)
        self.hot = self.engine.cache.hot
        self.keys = page_keys(root_key(self.info.fingerprint, "one"), PROMPT)

    def start(self, prompt, **fields):
        run, start = Run(0), pb.Start(prompt=prompt, max_tokens=8, tenant="one", **fields)
        return run, DecodeHandler(start, self.engine, PeerChannels(), run.hear)

    async def generate(self, prompt):
        return await self.start(prompt)[0].result()

    async def copy_is_held_up(self):
        assert await asyncio.to_thread(self.backend.entered.wait, 30)
        self.check()

    async def waits_for_the_copy(self, run):
        """The run needs pages that are pinned, so it begins only once the gate opens."""
        await asyncio.sleep(0.2)
        assert not run.tokens
        self.check()
        self.backend.gate.set()
        return await run.result()

    def check(self):
        check_hot_tier(self.engine)


@pytest.fixture
def rig(tiny):
    @asynccontextmanager
    async def rig(warm=0, leased=False):
        with ThreadPoolExecutor(1) as compute:
            made = Rig(tiny, compute, warm, leased)
            task = asyncio.create_task(made.engine.run())
            try:
                async with asyncio.timeout(60):
                    yield made
                made.check()
                assert threading.current_thread() not in made.backend.threads
                assert len(made.backend.threads) <= 1
            finally:
                made.backend.gate.set()
                task.cancel()
                await asyncio.wait([task])

    return rig


@pytest.fixture
async def expected(rig):
    """The answers to both prompts, and the pages of the first."""
    async with rig() as it:
        first, pages = await it.generate(PROMPT), await it.hot.read(it.keys)
        return first.answer, (await it.generate(OTHER)).answer, pages


@asynccontextmanager
async def with_warm_pages(rig, pages):
    async with rig(warm=64) as it:
        for key, page in pages.items():
            await it.store.put(key, page)
        yield it


async def test_the_pages_of_a_cancelled_load_are_reused_only_after_it(rig, expected):
    async with with_warm_pages(rig, expected[2]) as it:
        it.backend.gate.clear()
        _, handler = it.start(PROMPT)
        await it.copy_is_held_up()
        handler.cancel()
        assert (await it.waits_for_the_copy(it.start(OTHER)[0])).answer == expected[1]
        assert not any(key in it.hot for key in it.keys)


async def test_a_sequence_preempted_during_a_load_loads_again(rig, expected):
    async with with_warm_pages(rig, expected[2]) as it:
        it.backend.gate.clear()
        flex, _ = it.start(PROMPT, flex=True)
        await it.copy_is_held_up()
        urgent, _ = it.start(OTHER)
        await asyncio.sleep(0.05)
        assert len(it.engine.admission.flex_waiting) == 1
        assert (await it.waits_for_the_copy(urgent)).answer == expected[1]
        assert (await flex.result()).answer == expected[0]


async def test_other_sequences_run_during_a_load(rig, expected):
    async with with_warm_pages(rig, expected[2]) as it:
        it.backend.gate.clear()
        run, _ = it.start(PROMPT[:65])
        await it.copy_is_held_up()
        assert len((await it.generate([5])).tokens) == 8
        assert (await it.waits_for_the_copy(run)).report.cached_tokens == 64


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_cached_page_is_not_evicted_while_it_is_read(rig, expected, cancelled):
    async with rig() as it:
        await it.generate(PROMPT)
        it.backend.gate.clear()
        reading = asyncio.create_task(it.hot.read(it.keys))
        await it.copy_is_held_up()
        if cancelled:
            reading.cancel()
        assert (await it.waits_for_the_copy(it.start(OTHER)[0])).answer == expected[1]
        assert cancelled or await reading == expected[2]


async def test_a_page_that_is_hit_during_its_offload_stays_with_its_sequence(rig, expected):
    async with rig(warm=64) as it:
        await it.generate(PROMPT)
        it.backend.gate.clear()
        _, crowding = it.start(OTHER)
        await it.copy_is_held_up()
        crowding.cancel()
        again = await it.generate(PROMPT)
        assert (again.answer, again.report.cached_tokens) == (expected[0], 192)
        it.backend.gate.set()
        assert (await it.generate(OTHER)).answer == expected[1]
        again = await it.generate(PROMPT)
        assert (again.answer, again.report.cached_tokens) == (expected[0], 192)


async def test_a_prefill_preempted_during_an_export_sends_the_same_frames(rig):
    async def frames_of(it):
        request = pb.PrefillRequest(tenant="one", tokens=PROMPT[:192], formats=it.info.kv_formats, flex=True)
        frames = asyncio.Queue()
        handler = PrefillHandler(request, it.engine, PeerChannels(), lambda: False)
        await handler.stream(frames.put, BulkListener("127.0.0.1"))
        return [*filter(None, (frames.get_nowait() for _ in range(frames.qsize())))]

    async with rig() as it:
        wanted = await frames_of(it)
    async with rig() as it:
        it.hot.batch_pages = 1  # With more pages pinned, OTHER would not fit.
        it.backend.gate.clear()
        sending = asyncio.create_task(frames_of(it))
        await it.copy_is_held_up()
        await it.generate(OTHER)
        it.backend.gate.set()
        assert await sending == wanted


async def test_no_page_after_a_failed_import_counts_as_loaded(rig, expected):
    async with with_warm_pages(rig, expected[2]) as it:
        it.hot.batch_pages, it.backend.failures = 2, 1
        run = await it.generate(PROMPT)
        assert (run.answer, run.report.cached_tokens) == (expected[0], 0)


async def test_pages_are_loaded_in_batches_and_a_timeout_loses_none_that_came(rig):
    async with rig() as it:
        it.hot.batch_pages, batches, loaded, load = 2, [], [], it.hot.load
        it.hot.load = lambda targets, pages: (batches.append(targets), load(targets, pages))[1]
        sequence = Sequence([], 0, b"", pages=[7, 6, 5, 4, 3])
        it.backend.gate.clear()
        asyncio.get_running_loop().call_later(0.2, it.backend.gate.set)
        with pytest.raises(TimeoutError):
            async with PageWriter(it.engine, sequence, loaded.append) as writer, asyncio.timeout(0.05):
                for number in range(5):
                    await writer.write(WirePage(number, "bf16", bytes(PAGE)))
        assert (batches, [page.number for page in loaded]) == ([[7, 6], [5, 4]], [0, 1, 2, 3])


async def test_transfers_share_one_batch_of_buffers(rig):
    async with rig() as it, AsyncExitStack() as stack:
        it.hot.batch_pages, batches, load = 8, [], it.hot.load
        it.hot.load = lambda targets, pages: (batches.append(len(targets)), load(targets, pages))[1]
        for _ in range(4):
            writer = PageWriter(it.engine, Sequence([], 0, b"", pages=[7, 6, 5, 4]), lambda page: None)
            await stack.enter_async_context(writer)
        for number in range(4):
            await writer.write(WirePage(number, "bf16", bytes(PAGE)))
        await stack.aclose()
        assert (batches, it.hot.batch_share()) == ([2, 2], 8)


async def fetched(it, keys):
    frames, reader = asyncio.Queue(), PageReader(keys, 0, {"bf16": PAGE})
    await PageSender(it.engine.cache, frames.put, "bf16", keys, 0).send_cached()
    return [*filter(None, (reader.feed(*parse_frame(frames.get_nowait())) for _ in range(frames.qsize())))]


@pytest.mark.parametrize("seed", range(6))
async def test_a_fetch_sends_pages_from_any_mix_of_tiers_until_one_is_missing(rig, expected, seed):
    chance, pages = random.Random(seed), {key: page.data for key, page in expected[2].items()}
    async with rig(warm=64) as it:
        await it.generate(PROMPT)
        it.hot.batch_pages = 1 + seed
        for _ in range(6):
            key = chance.randbytes(32)
            pages[key] = chance.randbytes(PAGE)
            await it.store.put(key, StoredPage("bf16", KvSpec.of(it.info), pages[key]))
        keys = chance.sample([*pages], chance.randint(1, len(pages)))
        sent = await fetched(it, [*keys, bytes(32), keys[0]])
        assert [page.data for page in sent] == [pages[key] for key in keys]


async def test_a_fetch_frames_hot_pages_on_the_copy_thread_and_spares_it_the_others(rig, expected):
    async with with_warm_pages(rig, expected[2]) as it:
        threads, trips, save = [], [], it.hot.save
        it.hot.save = lambda pages, consume: (trips.append(pages), save(pages, consume))[1]

        def note(page):
            threads.append(threading.current_thread().name.partition("_")[0])
            return page

        await PageSender(it.engine.cache, asyncio.Queue().put, "bf16", it.keys, 0, note).send_cached()
        assert (threads, trips) == (["MainThread"] * 6, [])
        await it.generate(PROMPT)
        await PageSender(it.engine.cache, asyncio.Queue().put, "bf16", it.keys, 0, note).send_cached()
        assert threads[6:] == ["kv-copy"] * 6


@pytest.mark.parametrize("seed", range(4))
async def test_slow_copies_amid_cancellations_and_preemptions_give_no_wrong_page(rig, expected, seed):
    chance = random.Random(seed)

    async def decode(it):
        which = chance.randrange(2)
        run, handler = it.start((PROMPT, OTHER)[which], flex=chance.random() < 0.5)
        if chance.random() < 0.5:
            await asyncio.sleep(chance.random() / 50)
            handler.cancel()
        else:
            assert (await run.result()).answer == expected[which]

    async def fetch(it):
        for page in await fetched(it, it.keys):
            assert page.data == expected[2][it.keys[page.number]].data

    async def client(it):
        for _ in range(15):
            await chance.choice([decode, decode, fetch])(it)
            it.check()

    async with rig(warm=64) as it:
        it.hot.batch_pages, it.backend.delay = 1 + seed, 0.001
        await asyncio.gather(*(client(it) for _ in range(3)))


async def test_a_back_end_rests_only_once_its_copies_have_ended(rig, monkeypatch):
    monkeypatch.setattr(switcher, "_REST_SECONDS", 0)
    async with rig(leased=True) as it:
        await it.generate(PROMPT)
        it.backend.gate.clear()
        reading = asyncio.create_task(it.hot.read(it.keys[:1]))
        await it.copy_is_held_up()
        it.backend.rested.clear()
        await it.generate([5])
        assert not await asyncio.to_thread(it.backend.rested.wait, 0.2)
        it.backend.gate.set()
        await reading
        assert await asyncio.to_thread(it.backend.rested.wait, 30)


async def test_a_copy_that_hangs_makes_the_engine_stuck(rig, expected, monkeypatch):
    monkeypatch.setattr(manager, "_STUCK_SECONDS", 0)
    async with with_warm_pages(rig, expected[2]) as it:
        it.backend.gate.clear()
        run, _ = it.start(PROMPT)
        await it.copy_is_held_up()
        assert it.engine.stuck
        await it.waits_for_the_copy(run)
        assert not it.engine.stuck
