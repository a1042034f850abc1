"""Back ends are found by name, among them those of other installed distributions."""

import sys
from queue import SimpleQueue

import grpc
import pytest

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from support.processes import running, worker
from support.sessions import session
from tercet_core.errors import TercetError
from tercet_core.settings.process import ModelSettings, WorkerSettings
from tercet_proto.transport import CHANNEL_OPTIONS
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub
from tercet_workers.backends.discovery import find_backend
from tercet_workers.models.loading import load_models

PLUG_IN = """
from tercet_workers.backends.fused import loading as fused

def load(config):
    backend = fused.load(config)
    backend.description = f"acme holding {config.kv_format}"
    return backend

def load_any(config):
    from tercet_workers.backends.torch import loading

    return loading.load(config)

load_any.features = {"experts", "YaRN"}

def load_doomed(config):
    backend = fused.load(config)
    run = backend.run

    def fail(rows):
        if rows[0].end > 1:
            raise SystemExit("the device is lost")
        return run(rows)

    backend.run = fail
    return backend
"""


def install(site, distribution, **backends):
    """What pip leaves in site-packages."""
    metadata = site / f"{distribution}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in backends.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[tercet.backends]", *lines]))
    (site / f"{distribution}.py").write_text(PLUG_IN)


@pytest.fixture
def site(tmp_path, monkeypatch):
    install(tmp_path, "acme_kv", acme="acme_kv:load", fused="acme_kv:load", broken="acme_driver:load")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


async def test_a_worker_serves_on_a_plug_in(tiny, site):
    process = worker("decode", [tiny], backend="acme", kv_format="bf16", env={"PYTHONPATH": str(site)})
    with running(process):
        async with session(process.address) as decode:
            assert decode.info.implementation.endswith("acme holding bf16")
            assert len((await decode.generate([5, 6], 3)).tokens) == 3


def test_a_back_end_that_loses_its_device_ends_the_worker(tiny, site):
    install(site, "doomed_kv", doomed="doomed_kv:load_doomed")
    process = worker("decode", [tiny], backend="doomed", env={"PYTHONPATH": str(site)})
    start = pb.Start(id=1, model=tiny.name, tenant="a", prompt=[5, 6], max_tokens=2)
    commands = SimpleQueue()
    with running(process), grpc.insecure_channel(process.address, CHANNEL_OPTIONS) as channel:
        commands.put(pb.Command(starts=[start]))
        call = WorkerStub(channel).Session(iter(commands.get, None))
        try:
            assert process.popen.wait(60) == 1
        finally:
            commands.put(None)
            call.cancel()
        assert "the device is lost" in process.log()


def test_a_plug_in_gets_only_models_whose_features_it_declares(site):
    install(site, "newer_kv", newer="newer_kv:load_any")
    folder = write_checkpoint(site / "model", **ARCHITECTURE_MODELS["mixtral"])
    models = (ModelSettings(name="m", source=str(folder)),)
    [loaded] = load_models(
        WorkerSettings(pool="p", role="prefill", models=models, backend="newer", threads=1)
    )
    assert loaded.info.layers == 2
    (folder / "model.safetensors").unlink()  # The refusal comes before any weights are needed.
    with pytest.raises(TercetError, match="model m: mixtral needs experts, which the acme back end lacks"):
        load_models(WorkerSettings(pool="p", role="prefill", models=models, backend="acme"))


def test_a_plug_in_cannot_take_a_built_in_name(site):
    assert find_backend("fused").__module__.startswith("tercet_workers.")


def test_an_unknown_name_lists_the_known(site):
    with pytest.raises(TercetError, match=r"'acne' .* acme, broken, fused, torch, torch-cuda"):
        find_backend("acne")


def test_a_plug_in_that_cannot_be_imported_is_named(site):
    with pytest.raises(TercetError, match="broken from acme_driver:load: No module named"):
        find_backend("broken")


def test_two_plug_ins_with_one_name_are_refused(site):
    install(site, "rival_kv", acme="rival_kv:load")
    with pytest.raises(TercetError, match="both acme_kv:load and rival_kv:load"):
        find_backend("acme")


@pytest.mark.parametrize("name", ["torch", "torch-cuda"])
def test_without_pytorch_the_error_says_what_to_install(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(TercetError, match=r"install tercet\[torch\]"):
        find_backend(name)
