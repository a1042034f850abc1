"""A real engine, back end and disk under any mix of requests, cancellations, lost files and restarts."""

import asyncio
import tempfile
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.scheduling import check_hot_tier
from support.sessions import short_keys_in
from tercet_core.models.sizing import cold_entry_bytes
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_core.settings.process import WorkerSettings
from tercet_proto.keys import SHORT_KEY_BYTES
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.backends.base import Row
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_cache.offload_store import OffloadStore
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.models.loading import load_models
from tercet_workers.service.cache_feed import CacheFeed
from tercet_workers.service.decode import DecodeHandler
from tercet_workers.service.pause import PauseHandler

PAGE, HOT = 8192, 8
ENTRY = cold_entry_bytes(PAGE, 2)


def worker_settings(model, **fields):
    return WorkerSettings(
        pool="test", role="decode", models=[model], port=1, metrics_port=2, threads=1, **fields
    )


def answer_alone(backend, prompt, length):
    tokens = array("i", prompt)
    for end in range(1, len(prompt) + length):
        row = Row(tokens, end - 1, end, list(range(32)), int(end >= len(prompt)), prompt_length=len(prompt))
        tokens.extend(sample.token for sample in backend.run([row])[0])
    return list(tokens[len(prompt) :])


class Request:
    def __init__(self, start, engine):
        self.start, self.tokens, self.ended, self.failure, self.cancelled = start, [], False, None, False
        self.handler = DecodeHandler(start, engine, PeerChannels(), self.hear)

    def hear(self, event):
        assert not (self.ended or self.cancelled)
        self.tokens += event.tokens
        self.failure = event.failure.message
        self.ended = bool(event.finish or self.failure)


class Machine(RuleBasedStateMachine):
    def __init__(self, tiny, reference):
        super().__init__()
        self.tiny, self.reference = tiny, reference
        self.folder = tempfile.TemporaryDirectory()
        self.pages = Path(self.folder.name) / "pages"
        self.runner, self.compute = asyncio.Runner(), ThreadPoolExecutor(1)
        self.requests, self.ids, self.lost_files, self.task = [], count(), False, None

    @initialize(sizes=st.sampled_from([(0, 0), (2, 0), (14, 0), (0, 3), (0, 14), (3, 11), (4, 60)]))
    def begin(self, sizes):
        self.settings = worker_settings(
            self.tiny,
            hot_bytes=HOT * PAGE,
            warm_bytes=sizes[0] * PAGE,
            cold_bytes=sizes[1] * ENTRY,
            cold_dir=Path(self.folder.name),
        )
        self.pauses = []
        (self.model,) = load_models(self.settings)
        self.runner.run(self.start())

    async def start(self):
        self.metrics, self.cache_feed, self.told = WorkerMetrics("decode"), CacheFeed(), set()
        self.store = OffloadStore(self.settings, self.metrics.cache, self.cache_feed.changed)
        await self.store.refresh()
        self.engine = Engine(self.model, self.compute, self.store, self.metrics.model("tiny"), self.settings)
        self.watching = self.cache_feed.watch(self.wake, self.store.keys)
        self.watching.__enter__()
        self.task = asyncio.create_task(self.engine.run())

    def wake(self):
        if changes := self.cache_feed.take_changes(self.wake, self.engine.cache.__contains__):
            self.told = (self.told | short_keys_in(changes.added)) - short_keys_in(changes.removed)

    @property
    def live(self):
        return [it for it in self.requests if not (it.ended or it.cancelled)]

    @rule(
        runs=st.lists(st.tuples(st.integers(3, 4), st.sampled_from([1, 32, 95])), min_size=1, max_size=4),
        more=st.sampled_from([1, 40, 130]),
        tenant=st.sampled_from("ab"),
        flex=st.booleans(),
    )
    def add(self, runs, more, tenant, flex):
        info = self.model.info
        room = max(info.max_tokens, info.max_flex_tokens if flex else 0) - more
        prompt = [token for token, length in runs for _ in range(length)][:room]
        start = pb.Start(id=next(self.ids), prompt=prompt, max_tokens=more, tenant=tenant, flex=flex)
        self.requests.append(Request(start, self.engine))

    @rule(number=st.integers(0, 5))
    def cancel(self, number):
        for request in self.live[number : number + 1]:
            request.cancelled = True
            request.handler.cancel()

    @rule(number=st.integers(0, 5), seconds=st.sampled_from([0, 0.012]))
    def pause(self, number, seconds):
        async def begin(start):
            wanted = pb.Pause(tenant=start.tenant, tokens=start.prompt, seconds=seconds)
            self.pauses.append(PauseHandler(wanted, self.engine, PeerChannels()))

        for request in self.requests[number : number + 1]:
            self.runner.run(begin(request.start))

    @precondition(lambda self: self.pauses)
    @rule()
    def end_a_pause(self):
        self.pauses.pop(0).cancel()

    @rule(seconds=st.sampled_from([0, 0.001, 0.004, 0.02]))
    def let_it_run(self, seconds):
        self.runner.run(asyncio.sleep(seconds))

    @precondition(lambda self: self.settings.cold_bytes)
    @rule(number=st.integers(0, 9))
    def damage_a_file(self, number):
        for path in sorted(self.pages.glob("?" * 64))[number : number + 1]:
            self.lost_files = True
            try:
                with path.open("r+b") as file:
                    file.seek(5000)
                    file.write(b"rubbish")
            except FileNotFoundError:
                pass

    @rule()
    def restart(self):
        self.runner.run(self.stop())
        self.runner.run(self.start())

    @invariant()
    def no_page_is_lost_and_no_tier_is_over_its_size(self):
        assert not self.task.done(), self.task.result()
        check_hot_tier(self.engine)
        assert self.used("warm") <= self.settings.warm_bytes
        assert self.used("cold") <= self.settings.cold_bytes

    def used(self, tier):
        labels = {"role": "decode", "tier": tier, "state": "used"}
        return self.metrics.registry.get_sample_value("tercet_kv_tier_bytes", labels) or 0

    async def stop(self):
        """Once all is done, the tiers agree with their files, their gauges and what a gateway was told."""
        while self.pauses:
            self.end_a_pause()
        async with asyncio.timeout(120):
            while (
                not self.engine.idle or self.store._writing or self.engine.cache._offload_requested.is_set()
            ):
                assert not self.task.done(), self.task.result()
                await asyncio.sleep(0.002)
        await self.store.refresh()
        pool, keys = self.engine.admission.pool, self.store.keys()
        assert self.engine.idle
        assert pool.available == HOT
        assert not self.store.hints._owners
        assert self.used("warm") == PAGE * len({key for key in keys if self.store.in_memory(key)})
        assert self.used("cold") == ENTRY * len([*self.pages.glob("?" * 64)])
        self.wake()
        assert self.told == {key[:SHORT_KEY_BYTES] for key in (*keys, *pool.keys())}
        self.watching.__exit__(None, None, None)
        self.task.cancel()
        await asyncio.wait([self.task])
        await asyncio.wrap_future(self.compute.submit(int))
        await self.store.flush(self.engine.cache.hot.read_all(), 10)
        self.store.close()

    def teardown(self):
        try:
            if self.task:
                self.runner.run(self.stop())
        finally:
            self.runner.close()
            self.compute.shutdown()
            self.folder.cleanup()
        for request in self.requests:
            wanted = answer_alone(self.reference, request.start.prompt, request.start.max_tokens)
            assert request.tokens == wanted[: len(request.tokens)]
            assert request.cancelled or request.tokens == wanted or (self.lost_files and request.start.flex)


def test_any_mix_of_events_across_the_tiers(tiny, monkeypatch):
    monkeypatch.setattr("tercet_workers.service.pause.SHORT_SECONDS", 0.01)
    monkeypatch.setattr("tercet_workers.service.pause._LEAD_SECONDS", 0.01)
    (reference,) = load_models(worker_settings(tiny))
    options = settings(
        max_examples=60, stateful_step_count=30, deadline=None, derandomize=True, database=None
    )
    run_state_machine_as_test(lambda: Machine(tiny, reference.backend), settings=options)
