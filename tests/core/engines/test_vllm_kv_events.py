"""Which vLLM servers report their caches, and where their events go."""

import json
from pathlib import Path

import pytest

from core.engines.test_vllm_driver import H100, args, driver
from tercet_core.engines.driver import WorkerPlacement
from tercet_core.engines.vllm.arguments import read_arguments
from tercet_vllm.kv_events import middleware

PLACEMENT = WorkerPlacement("0.0.0.0", 8000, plugin_dir=Path("/plugins"), runtime_prefix="/private/a-")


def command(role="decode", placement=PLACEMENT, **spec):
    return driver(role, **spec).command(placement, [None])


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("fields", "engines"),
    [({}, 1), ({"devices": 4, "nodes": 2, "parallelism": {"tensor": 2, "data": 4}}, 4), (args("-dp=2"), 2)],
)
def test_events_go_only_to_private_sockets_that_the_middleware_reads(role, fields, engines):
    made = command(role, **{role: fields})
    options, settings = read_arguments(made.args), json.loads(made.env[middleware.SETTINGS_VARIABLE])
    publisher = options["--kv-events-config"]
    assert options["--middleware"] == f"{middleware.__name__}.{middleware.KvPagesMiddleware.__name__}"
    assert publisher["enable_kv_cache_events"] and settings["engines"] == engines
    assert (publisher["endpoint"], publisher["replay_endpoint"]) == (settings["endpoint"], settings["replay"])
    assert all(settings[it].startswith("ipc:///private/a-") for it in ("endpoint", "replay"))
    assert settings["socket"].startswith("/private/a-")


@pytest.mark.parametrize(
    "spec",
    [
        args("--kv-events-config={}"),
        args("--kv_events", '{"enable_kv_cache_events": true}'),
        args("--kv-events-config.topic=mine"),
        args("--data-parallel-rank=1"),
        {"env": [{"name": "VLLM_USE_RUST_FRONTEND", "value": "1"}]},
        {"decode": H100, "vllm": {"image": "vllm/vllm-openai:v0.20.1"}},
        {"model": {"task": "embed"}},
        {"placement": WorkerPlacement("0.0.0.0", 8000, runtime_prefix="/private/a-")},
    ],
)
def test_a_server_that_could_not_report_starts_as_the_user_gave_it(spec):
    made = command(**spec)
    assert middleware.SETTINGS_VARIABLE not in made.env
    assert not [it for it in made.args if "ipc://" in it or it.startswith("--middleware")]
