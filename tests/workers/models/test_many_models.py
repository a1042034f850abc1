"""Several models on workers whose `weightMemory` holds only some."""

import asyncio
import random
import shutil
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from support.checkpoints import write_checkpoint
from support.processes import running, worker
from support.sessions import random_prompt, session
from tercet_core.errors import ManifestError
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.sizing import ModelSize
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_core.settings.process import LIVENESS_SERVICE, ModelSettings
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine import engine
from tercet_workers.models import loading, switcher
from tercet_workers.scheduling import budget
from tercet_workers.server import serve


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp(name), seed=seed, max_position_embeddings=8192)
        for seed, name in enumerate("abc")
    }


@pytest.fixture
def make(folders, tmp_path):
    """A worker of the three models that has room for `room` of them."""

    def make(role, room, **settings):
        models = [ModelSettings(name=name, source=str(folder)) for name, folder in folders.items()]
        size = ModelSize.of(read_shape(folders["a"])).weight_bytes
        return worker(role, models, weight_bytes=room * size, packed_dir=tmp_path, **settings)

    return make


@asynccontextmanager
async def inside(process, **before):
    """Serves in this process. `before` names back end methods, each with a function of the model's name."""

    def hinder(backend, name, method):
        real = getattr(backend, method)
        setattr(backend, method, lambda *given: (before[method](name), real(*given))[1])

    models, stop = loading.load_models(process.settings), asyncio.Event()
    for model in models:
        for method in before:
            hinder(model.backend, model.info.name, method)
    server = asyncio.create_task(serve(process.settings, models, WorkerMetrics(process.role), stop))
    try:
        async with session(process.address) as opened:
            yield opened
    finally:
        stop.set()
        await server


async def test_interleaved_requests_get_the_answers_of_a_worker_that_holds_all(make, tmp_path):
    chance = random.Random(0)
    asked = [
        (random_prompt(chance.choice([5, 70, 200]), it), {"model": "abc"[it % 3], "flex": it % 5 == 0})
        for it in range(45)
    ]
    async with inside(make("decode", 3)) as roomy:
        expected = [(await roomy.generate(prompt, 30, **fields)).answer for prompt, fields in asked]
        assert not roomy.updates[-1].load.absent_models and not list(tmp_path.iterdir())
    with running(make("prefill", 1), make("decode", 1, hot_bytes=3 * 30 * 8192, warm_bytes=1 << 20)) as both:
        async with session(both[0].address) as prefill, session(both[1].address) as decode:
            assert decode.updates[0].load.absent_models == ["b", "c"]
            assert [it.value for it in both[1].samples() if it.name == "tercet_weights_loads_total"] == [
                0
            ] * 3
            runs = [
                await decode.start(prompt, 30, prefill=prefill.peer, **fields) for prompt, fields in asked
            ]
            assert [(await run.result()).answer for run in runs] == expected
            assert sum(run.report.transferred_tokens for run in runs)
            await decode.generate([5], model="b")
            assert decode.updates[-1].load.absent_models == ["a", "c"]
        for process in both:
            resident, limit = (
                process.metric("tercet_weights_bytes", state=it) for it in ("resident", "limit")
            )
            assert (resident, process.metric("tercet_weights_resident")) == (limit, 1)
            loads = process.metric("tercet_weights_loads_total")
            assert 2 <= loads == process.metric("tercet_weights_load_seconds_count")
            assert not process.metric("tercet_weights_faults_total")
    assert len(list(tmp_path.glob("packed/*"))) == 3


async def test_requests_that_come_together_cost_a_load_for_each_model(make, monkeypatch):
    monkeypatch.setattr("tercet_workers.scheduling.model_scheduler.LEAST_QUANTUM_SECONDS", 60)
    loads, gate = [], threading.Event()
    async with inside(make("decode", 1), load_weights=lambda it: (loads.append(it), gate.wait(60))) as decode:
        runs = [await decode.start([5], 20, model=name) for name in "bca" * 10]
        await decode.until(lambda update: update.load.waiting == 30)
        gate.set()
        assert [len((await run.result()).tokens) for run in runs] == [20] * 30
    assert loads == ["b", "c", "a"]


async def test_a_slow_load_holds_up_no_other_model_no_handoff_and_no_probe(make, monkeypatch):
    monkeypatch.setattr(engine, "_STUCK_SECONDS", 0)
    process, gate = make("decode", 2), threading.Event()
    async with (
        inside(make("prefill", 3)) as prefill,
        inside(process, load_weights=lambda _: gate.wait(60)) as decode,
    ):
        await decode.generate([5], model="b")
        waiting = await decode.start(random_prompt(100), model="c", prefill=prefill.peer)
        await decode.until(lambda _: waiting.reports)
        assert len((await decode.generate([5], 50, model="b")).tokens) == 50
        assert await asyncio.to_thread(process.is_serving, LIVENESS_SERVICE)
        assert (waiting.report.transferred_tokens, waiting.tokens) == (96, [])
        gate.set()
        assert len((await waiting.result()).tokens) == 8


@pytest.mark.parametrize("copy", ["import_page", "export_page"])
async def test_a_model_is_swapped_out_and_in_while_its_pages_are_copied(make, copy):
    entered, gate, prompt = threading.Event(), threading.Event(), random_prompt(100)
    held = {copy: lambda name: name == "a" and (entered.set(), gate.wait(60))}
    async with inside(make("prefill", 1), **held) as prefill, inside(make("decode", 1), **held) as decode:
        run = await decode.start(prompt, prefill=prefill.peer)
        await asyncio.to_thread(entered.wait, 60)
        assert (
            await decode.generate(prompt, model="b", prefill=prefill.peer)
        ).report.transferred_tokens == 96
        # "a" has work, so it may be back by the time that "b"'s last token is reported.
        assert "a" not in decode.updates[0].load.absent_models
        assert any("a" in update.load.absent_models for update in decode.updates)
        gate.set()
        assert (await run.result()).report.transferred_tokens == 96
        assert run.answer == (await decode.generate(prompt)).answer


async def test_a_long_stream_is_swapped_out_and_goes_on(make, monkeypatch):
    monkeypatch.setattr("tercet_workers.scheduling.model_scheduler.LEAST_QUANTUM_SECONDS", 0)
    async with inside(make("decode", 1)) as decode:
        expected = (await decode.generate([5], 4000)).answer
        stream = await decode.start([5], 4000)
        await stream.began.wait()
        await decode.generate([5], model="b")
        assert not stream.finish
        assert (await stream.result()).answer == expected


async def test_a_model_with_interactive_work_goes_before_one_with_flex_work(make, monkeypatch):
    monkeypatch.setattr("tercet_workers.scheduling.model_scheduler._FLEX_SHARE", 1e-9)
    steps = []
    async with inside(make("decode", 3), run=steps.append) as decode:
        flex = await decode.start([5], 4000, flex=True)
        await flex.began.wait()
        await decode.generate([5], 100, model="b")
        await flex.result()
    assert "a" + "b" * 100 + "a" in "".join(steps)


async def test_waiting_for_another_models_step_is_not_learnt_as_a_cost(make, monkeypatch):
    learnt, gate, entered = [], threading.Event(), threading.Event()
    monkeypatch.setattr(
        budget.StepBudget, "learn", lambda _, work, __, seconds: learnt.append((work.tokens, seconds))
    )
    async with inside(make("decode", 3), run=lambda _: (entered.set(), gate.wait(60))) as decode:
        await decode.start([5], 1)
        await asyncio.to_thread(entered.wait)
        second = await decode.start([5, 6], 1, model="b")
        await asyncio.sleep(0.5)
        gate.set()
        await second.result()
    assert dict(learnt)[2] < dict(learnt)[1] / 2


async def test_an_idle_model_gives_back_its_buffers(make, monkeypatch):
    monkeypatch.setattr(switcher, "_REST_SECONDS", 0)
    rested = []
    async with inside(make("decode", 3), rest=rested.append) as decode:
        first, second = [(await decode.generate([5], model="b")).answer for _ in range(2)]
    assert (first, set(rested)) == (second, {"b"})


async def test_weights_that_are_nowhere_fail_only_their_own_requests_and_only_until_they_are_back(
    make, folders, tmp_path
):
    async with inside(make("decode", 1)) as decode:
        for path in tmp_path.glob("packed/*"):
            path.write_text("")
        moved = shutil.move(folders["b"], tmp_path / "moved")
        try:
            failure = (await decode.generate([5], model="b")).failure
        finally:
            shutil.move(moved, folders["b"])
        assert failure.code == pb.Failure.CODE_INTERNAL
        assert "cannot load the weights of b: cannot read" in failure.message
        for name in "abc":
            assert (await decode.generate([5], model=name)).finish


async def test_weights_that_cannot_be_loaded_end_the_handoffs_of_their_requests(make):
    entered, gate = threading.Event(), threading.Event()

    def fail(_):
        entered.wait(60)
        raise OSError("provoked")

    async with (
        inside(make("prefill", 3), run=lambda _: (entered.set(), gate.wait(60))) as prefill,
        inside(make("decode", 1), load_weights=fail) as decode,
    ):
        try:
            run = await decode.generate(random_prompt(100), model="b", prefill=prefill.peer)
            assert "cannot load the weights of b" in run.failure.message
            await prefill.until(lambda update: not update.load.used_pages, seconds=10)
        finally:
            gate.set()


def test_the_files_of_models_that_are_no_longer_served_go_at_the_next_start(make, tmp_path):
    settings = make("decode", 1).settings
    for count in (3, 2):
        for model in loading.load_models(settings.model_copy(update={"models": settings.models[:count]})):
            model.backend.close()
        assert len(list(tmp_path.glob("packed/*"))) == count


def test_a_back_end_that_cannot_unload_is_refused_by_name(make, monkeypatch):
    monkeypatch.setattr(loading, "find_backend", lambda name: lambda _: SimpleNamespace(close=lambda: None))
    with pytest.raises(ManifestError, match=r"spec\.decode\.weightMemory .* the acme back end cannot unload"):
        loading.load_models(make("decode", 2, backend="acme").settings)
