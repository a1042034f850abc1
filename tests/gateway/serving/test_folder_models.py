"""A model in a folder whose files are replaced while the pool runs."""

import json
import shutil

import pytest

from gateway.harness import eventually, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from support.processes import SMOL
from tercet_core.models.files import fetch_model, folder_revision
from tercet_core.settings.process import ModelSettings, StaticWorkers, WorkerSettings
from tercet_gateway import server
from tercet_gateway.serving import model_registry
from tercet_gateway.serving.gateway import Gateway
from tercet_workers.models.loading import load_models


class FolderPool:
    """A gateway for one folder, and decode workers that start on whatever the folder then holds."""

    def __init__(self, folder):
        self.folder, self.models = folder, (ModelSettings(name="smol", source=str(folder)),)
        self.gateway, self.reads = None, 0

    def worker(self):
        worker = ScriptedWorker(source=str(self.folder))
        worker.info.models[0].revision = folder_revision(self.folder)
        return worker

    def serve(self, *workers):
        return gateway_inside(
            StaticWorkers(decode=[it.address for it in workers]), self.models, drain_seconds=0
        )

    async def switch_to(self, worker):
        settings = self.gateway.settings.model_copy(
            update={"workers": StaticWorkers(decode=[worker.address])}
        )
        self.gateway.configure(settings, None)
        await eventually(lambda: self.gateway.unready_reason() is None, "the gateway to connect")


@pytest.fixture
def pool(text_folders, tmp_path, monkeypatch):
    pool, load = FolderPool(tmp_path / "model"), model_registry.ModelText
    shutil.copytree(text_folders["sentencepiece"], pool.folder)

    def make_gateway(*given):
        pool.gateway = Gateway(*given)
        return pool.gateway

    def counted(*given):
        pool.reads += 1
        return load(*given)

    monkeypatch.setattr(server, "Gateway", make_gateway)
    monkeypatch.setattr(model_registry, "ModelText", counted)
    return pool


def swap_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["<0x61>"], vocabulary["<0x62>"] = vocabulary["<0x62>"], vocabulary["<0x61>"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def add_end_token(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [77]}))


async def answered(inside, worker):
    """The text of token 100, which is "a" at first, and whether token 77 would have ended the answer."""
    reply = inside.complete("the")
    start = await worker.answer()
    return (await reply).json()["choices"][0]["text"], 77 in start.stop_tokens


@pytest.mark.parametrize(("replace", "expected"), [(swap_tokens, ("b", False)), (add_end_token, ("a", True))])
async def test_each_worker_is_served_with_the_files_that_it_started_with(pool, replace, expected):
    async with pool.worker() as old, pool.serve(old) as inside:
        await inside.ready()
        replace(pool.folder)
        assert await answered(inside, old) == ("a", False) and pool.reads == 1
        async with pool.worker() as new:
            await pool.switch_to(new)
            assert await answered(inside, new) == expected


async def test_a_request_that_waits_for_a_worker_gets_the_files_that_it_starts_with(pool):
    async with pool.serve() as inside:
        await inside.ready()
        reply = inside.complete("the")
        await eventually(lambda: inside.metric("tercet_gateway_queued_requests"), "the queue")
        swap_tokens(pool.folder)
        async with pool.worker() as worker:
            await pool.switch_to(worker)
            await worker.answer()
            assert (await reply).json()["choices"][0]["text"] == "b"


async def test_a_worker_whose_tokenizer_is_gone_is_not_served_with_another(pool, caplog):
    async with pool.worker() as old:
        swap_tokens(pool.folder)
        async with pool.serve() as inside:
            await inside.ready()
            await pool.switch_to(old)
            assert (await inside.complete("the")).json()["error"]["code"] == "model_unavailable"
            assert "not the one that the workers started with" in caplog.text and old.starts.empty()


async def test_an_edited_template_alone_needs_no_restart_of_the_workers(pool):
    async with pool.worker() as old:
        (pool.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
        async with pool.serve(old) as inside:
            await inside.ready()
            assert await answered(inside, old) == ("a", False)


def test_a_worker_reports_the_revision_of_a_folders_files():
    folder = fetch_model(SMOL, weights=True)
    model = ModelSettings(name="smol", source=str(folder), max_context=64)
    (loaded,) = load_models(WorkerSettings(pool="test", role="prefill", models=(model,), threads=1))
    loaded.backend.close()
    assert loaded.info.revision == folder_revision(folder) is not None
