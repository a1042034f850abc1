"""A real engine on a disk that pauses or loses pages, and with tiers that are only just large enough."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from support.sessions import Run, random_prompt
from tercet_core.models.sizing import cold_entry_bytes
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_core.settings.process import WorkerSettings
from tercet_proto.keys import page_keys, root_key
from tercet_proto.kv_spec import KvSpec
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_cache import offload_store
from tercet_workers.kv_cache.cold_entry import StoredPage
from tercet_workers.kv_cache.cold_store import ColdStore
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.models.loading import load_models
from tercet_workers.service.decode import DecodeHandler

PAGE = 8192
ENTRY = cold_entry_bytes(PAGE, 2)


class Rig:
    def __init__(self, model, folder, compute, hot, warm, cold):
        sizes = {"hot_bytes": hot * PAGE, "warm_bytes": warm * PAGE, "cold_bytes": cold * ENTRY}
        settings = WorkerSettings(
            pool="test", role="decode", models=[model], port=1, metrics_port=2, cold_dir=folder, **sizes
        )
        (self.model,) = load_models(settings.model_copy(update={"threads": 1}))
        self.metrics = WorkerMetrics("decode")
        self.store = offload_store.OffloadStore(settings, self.metrics.cache, lambda key: None)
        self.engine = Engine(self.model, compute, self.store, self.metrics.model("tiny"), settings)

    async def generate(self, prompt, more, heard=lambda run: None):
        run = Run(0)
        start = pb.Start(prompt=prompt, max_tokens=more, tenant="one", flex=True)
        DecodeHandler(start, self.engine, PeerChannels(), lambda event: (run.hear(event), heard(run)))
        await asyncio.wait_for(run.ended.wait(), 20)
        return run


@pytest.fixture
def rig(tiny, tmp_path):
    @asynccontextmanager
    async def rig(hot=8, warm=0, cold=0):
        with ThreadPoolExecutor(1) as compute:
            made = Rig(tiny, tmp_path, compute, hot, warm, cold)
            await made.store.refresh()
            task = asyncio.create_task(made.engine.run())
            try:
                yield made
            finally:
                task.cancel()
                await asyncio.wait([task])
                made.store.close()

    return rig


async def answer(rig, prompt, more):
    async with rig(hot=64) as roomy:
        return (await roomy.generate(prompt, more)).answer


@pytest.mark.parametrize("hot", [3, 7, 8, 16])
async def test_a_flex_context_that_grows_out_of_the_hot_tier_goes_on(rig, hot):
    """With nothing else to wake the engine. The second time, its first page is a copy that has no key."""
    prompt, more = random_prompt(32), 32 * hot - 10
    async with rig(hot=hot, warm=64) as it:
        await it.generate(prompt, 1)
        run = await it.generate(prompt, more)
    assert run.answer == await answer(rig, prompt, more)


@pytest.fixture
def pause(monkeypatch):
    """`pause(method, seconds)` holds up the disk's next such call for longer than it is waited for."""
    monkeypatch.setattr(offload_store, "DISK_SECONDS", 0.25)
    over = threading.Event()

    def pause(method, seconds=1):
        real = getattr(ColdStore, method)

        def late(*given):
            setattr(ColdStore, method, real)
            over.wait(seconds)
            return real(*given)

        monkeypatch.setattr(ColdStore, method, late)

    yield pause
    over.set()


@pytest.mark.parametrize("method", ["read", "write"])
async def test_a_large_context_waits_for_a_disk_that_pauses(rig, pause, method):
    prompt = random_prompt(270)
    async with rig(cold=64) as it:
        run = await it.generate(prompt, 60, lambda run: len(run.tokens) == 1 and pause(method, 2))
    assert run.answer == await answer(rig, prompt, 60)


async def test_a_large_context_outlives_any_number_of_losses_while_it_gets_further(rig, tmp_path):
    prompt = random_prompt(270)
    async with rig(cold=64) as it:
        first = page_keys(root_key(it.model.info.fingerprint, "one"), prompt)[0]
        path = tmp_path / "pages" / first.hex()
        run = await it.generate(prompt, 60, lambda run: len(run.tokens) % 10 or path.unlink(True))
    assert run.answer == await answer(rig, prompt, 60)


async def test_other_pages_push_none_of_a_large_context_off_the_disk(rig):
    """Its earlier turn fills the cold tier, and others have filled the warm one since."""
    prompt = random_prompt(270)
    async with rig(warm=4, cold=8) as it:
        await it.generate(prompt, 1)
        await it.store.flush([], 10)
    async with rig(warm=4, cold=8) as it:
        for number in range(4):
            await it.store.put(
                bytes([number]) * 32, StoredPage("bf16", KvSpec.dense(2, 1, PAGE // 256), bytes(PAGE))
            )
        run = await it.generate(prompt, 100)
        labels = {"role": "decode", "model": "tiny", "kind": "computed"}
        computed = it.metrics.registry.get_sample_value("tercet_worker_tokens_total", labels)
    assert (run.report.cached_tokens, computed) == (256, 270 + 99 - 256)
    assert run.answer == await answer(rig, prompt, 100)


async def test_a_flush_goes_on_after_the_disk_has_paused_and_ends_on_time(rig, pause, tmp_path):
    pages = [
        (bytes([number]) * 32, StoredPage("bf16", KvSpec.dense(2, 1, PAGE // 256), bytes(PAGE)))
        for number in range(20)
    ]
    async with rig(cold=64) as it:
        pause("write")
        await it.store.flush(pages[:10], 20)
        assert len([*tmp_path.glob("pages/" + "?" * 64)]) == 10
        pause("write", 60)
        began = time.monotonic()
        await it.store.flush(pages[10:], 0.5)
        assert time.monotonic() - began < 30
