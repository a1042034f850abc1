"""Starting, draining and health."""

import asyncio
import dataclasses
import signal
import socket
import threading
from contextlib import asynccontextmanager

import pytest

from support.processes import running, wait_until, worker
from support.sessions import random_prompt, session
from tercet_core.errors import ModelNotFoundError, NotEnoughMemoryError
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_core.settings.process import LIVENESS_SERVICE, ModelSettings
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine import engine
from tercet_workers.models.loading import load_models
from tercet_workers.server import serve


class Hindered:
    """The real back end, with something that happens before each step."""

    def __init__(self, backend, before):
        self._backend, self._before = backend, before

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, rows):
        self._before()
        return self._backend.run(rows)


@asynccontextmanager
async def hindered(process, before):
    """Serves the process's settings in this one. Yields a session, and the event that stands for SIGTERM."""
    (model,) = load_models(process.settings)
    model = dataclasses.replace(model, backend=Hindered(model.backend, before))
    stop = asyncio.Event()
    server = asyncio.create_task(serve(process.settings, [model], WorkerMetrics(process.role), stop))
    try:
        async with session(process.address) as opened:
            yield opened, stop
    finally:
        stop.set()
        await server


async def test_liveness_holds_during_a_slow_step_and_fails_for_a_stuck_one(tiny, monkeypatch):
    process, gate = worker("decode", [tiny]), threading.Event()

    async def live():
        return await asyncio.to_thread(process.is_serving, LIVENESS_SERVICE)

    async with hindered(process, lambda: gate.wait(60)) as (decode, _):
        run = await decode.start([5], 1)
        await decode.until(lambda update: update.load.running)
        assert await live()
        gate.set()
        await run.result()
        gate.clear()
        monkeypatch.setattr(engine, "_STUCK_SECONDS", 0)
        monkeypatch.setattr(engine, "_STUCK_FACTOR", 0)
        run = await decode.start([5], 1)
        await asyncio.to_thread(
            wait_until, lambda: not process.is_serving(LIVENESS_SERVICE), "it to be stuck"
        )
        await asyncio.sleep(0.2)
        with pytest.raises(TimeoutError):  # To a gateway, it is frozen.
            await asyncio.wait_for(decode.until(lambda update: True), 1.5)
        gate.set()
        await run.result()
        assert await live()


async def test_a_long_prefill_is_not_mistaken_for_a_dead_one(tiny, decode):
    gate = threading.Event()
    async with hindered(worker("prefill", [tiny]), lambda: gate.wait(60)) as (prefill, _):
        run = await decode.start(random_prompt(100), prefill=prefill.peer)
        await asyncio.sleep(6)
        gate.set()
        assert (await run.result()).report.transferred_tokens == 96


async def test_decode_reads_the_prompt_itself_when_prefills_engine_hangs(tiny, decode, monkeypatch):
    gate = threading.Event()
    async with hindered(worker("prefill", [tiny]), lambda: gate.wait(60)) as (prefill, _):
        monkeypatch.setattr(engine, "_STUCK_SECONDS", 0)
        run = await (await decode.start(random_prompt(101), prefill=prefill.peer)).result()
        gate.set()
        assert run.tokens and run.report.transferred_tokens == 0


async def test_a_failed_step_fails_its_sequences_and_no_later_one(tiny):
    faults = [RuntimeError("provoked")]

    def fail_once():
        if faults:
            raise faults.pop()

    async with hindered(worker("decode", [tiny]), fail_once) as (decode, _):
        failure = (await decode.generate([5])).failure
        assert (failure.code, failure.message) == (pb.Failure.CODE_INTERNAL, "the back end failed: provoked")
        assert (await decode.generate([5])).finish == pb.FINISH_LENGTH
        await decode.until_empty()


async def test_a_draining_worker_finishes_what_it_has_and_takes_nothing_new(tiny):
    process, gate = worker("decode", [tiny]), threading.Event()
    async with hindered(process, lambda: gate.wait(60)) as (decode, stop):
        run = await decode.start([5], 20)
        await decode.until(lambda update: update.load.running)
        stop.set()
        await decode.until(lambda update: update.draining)
        assert not await asyncio.to_thread(process.is_ready)
        assert (await decode.generate([5])).failure.code == pb.Failure.CODE_UNAVAILABLE
        gate.set()
        assert len((await run.result()).tokens) == 20


async def test_what_outlasts_the_drain_is_handed_back(tiny):
    gate = threading.Event()
    async with hindered(worker("decode", [tiny], drain_seconds=0.1), lambda: gate.wait(60)) as (decode, stop):
        run = await decode.start([5], 20)
        await decode.until(lambda update: update.load.running)
        stop.set()
        assert (await run.result()).failure.code == pb.Failure.CODE_UNAVAILABLE
        gate.set()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_an_idle_worker_exits_cleanly_with_a_session_open(tiny, number):
    with running(worker("decode", [tiny], drain_seconds=600)) as (process,):
        async with session(process.address):
            process.signal(number)
            assert await asyncio.to_thread(process.popen.wait, 60) == 0
        assert "Traceback" not in process.log()


async def test_a_gateway_that_leaves_takes_its_sequences_along(workers, decode):
    async with session(workers[1].address) as leaving:
        for _ in range(20):
            run = await leaving.start([5], 8000)
        await run.began.wait()
    await decode.until_empty()
    assert workers[1].metric("tercet_worker_tokens_total", kind="sampled") < 20 * 8000


def last_words(process):
    with process:
        code = process.popen.wait(60)
        assert "Traceback" not in process.log()
        return code, process.log().splitlines()[-1]


def test_a_worker_that_cannot_start_says_why(tiny):
    code, line = last_words(worker("decode", [ModelSettings(name="m", source="/no/such/folder")]))
    assert (code, "/no/such/folder" in line) == (ModelNotFoundError.exit_code, True)
    code, line = last_words(worker("decode", [tiny], hot_bytes=1 << 50))
    assert (code, "not enough memory" in line) == (NotEnoughMemoryError.exit_code, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, line = last_words(worker("decode", [tiny], port=taken.getsockname()[1]))
    assert (code, "is the port in use" in line) == (1, True)
