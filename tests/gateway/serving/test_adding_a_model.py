"""A model is added to a pool of real processes, which roll as pods do, under a stream."""

import pytest

from gateway.harness import client_of
from support.checkpoints import write_checkpoint
from support.processes import SMOL, Process, gateway, running, wait_until, worker
from tercet_core.settings.process import ModelSettings, StaticWorkers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
REQUEST = {
    "model": "smol",
    "prompt": "The three of them set out at dawn, and by noon they had reached the river. " * 3,
    "max_tokens": 200,
    "seed": 5,
    "extra_body": {"ignore_eos": True},
}
SMOL_BYTES = 268_959_744


def test_adding_a_model_interrupts_no_stream(tmp_path):
    """The new worker has room for one model, and starts with the added one."""
    added = ModelSettings(name="added", source=str(write_checkpoint(tmp_path / "added")))
    old = worker("decode", drain_seconds=0)
    new = worker("decode", [added, SMOL], weight_bytes=SMOL_BYTES, packed_dir=tmp_path)
    settings, file = gateway([], [old]).settings, tmp_path / "settings.json"
    file.write_text(settings.to_json())
    front = Process(settings, arguments=["--settings", str(file)])
    with running(old, new, front):
        client = client_of(front)
        stream = client.completions.create(**REQUEST, stream=True, stream_options={"include_usage": True})
        chunks = [next(stream) for _ in range(3)]

        workers = StaticWorkers(decode=[old.address, new.address])
        changed = tmp_path / "changed.json"
        changed.write_text(
            settings.model_copy(update={"models": (added, SMOL), "workers": workers}).to_json()
        )
        changed.replace(file)
        wait_until(lambda: front.metric("tercet_gateway_workers") == 2, "the gateway to reload")
        assert old.stop() == 0
        assert client.completions.create(model="added", prompt="the", max_tokens=4).usage.completion_tokens

        *chunks, last = [*chunks, *stream]
        assert (last.usage.completion_tokens, last.timings["migrations"]) == (200, 1)
        assert (
            "".join(it.choices[0].text for it in chunks)
            == client.completions.create(**REQUEST).choices[0].text
        )
        assert {model.id for model in client.models.list()} == {"added", "smol"}
        assert new.metric("tercet_weights_loads_total", model="smol")
