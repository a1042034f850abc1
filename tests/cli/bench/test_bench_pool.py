"""The whole command against `tercet up` with a tiny checkpoint."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from support.bench import bench, bench_json
from support.checkpoints import write_checkpoint
from support.up import Up
from tercet_core.errors import TercetError

SHORT = ("--prompt-tokens", 128, "--output-tokens", 6)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    models = [
        {"name": "tiny", "source": str(write_checkpoint(folder / "tiny", vocab_size=10_000))},
        {"name": "few-ids", "source": str(write_checkpoint(folder / "few-ids"))},
    ]
    spec = {"models": models, "prefill": {"replicas": 0}, "decode": {"threads": 1}}
    pool = {"apiVersion": "tercet.dev/v1alpha1", "kind": "InferencePool", "metadata": {"name": "b"}}
    (folder / "pool.json").write_text(json.dumps(pool | {"spec": spec}))
    with Up(folder / "pool.json") as up:
        yield up.wait_ready().url


def levels(document):
    return document["servers"][0]["levels"]


def test_the_url_is_enough(url):
    document = bench_json(url)
    (server,) = document["servers"]
    assert (server["model"], server["context"], server["token_ids"]) == ("tiny", 512, True)
    assert [(it["level"], it["requests"]) for it in levels(document)] == [(1, 8), (4, 16), (16, 64)]
    for it in levels(document):
        assert (it["failed"], it["cached_tokens"]) == (0, 0)
        assert (it["prompt_tokens"], it["output_tokens"]) == (256 * it["requests"], 64 * it["requests"])
        assert 0 < it["ttft"]["p50"] <= it["latency"]["p50"] <= it["seconds"]


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/chat/completions", "a=b={}/v1/"])
def test_forms_of_a_url(url, form):
    result = bench(form.format(url), "--concurrency", 1, "--requests", 1, *SHORT)
    assert result.exit_code == 0 and "(tiny)" in result.stdout
    assert "\x1b" not in result.output and "warming up" not in result.stderr


def test_prompts_repeat_only_with_the_seed(url):
    arguments = (url, "--concurrency", "1,2", "--requests", 2, "--rounds", 2, *SHORT)
    first, second = bench_json(*arguments), bench_json(*arguments)
    assert [it["cached_tokens"] for it in levels(first) + levels(second)] == [0] * 4
    again = bench_json(*arguments, "--seed", first["settings"]["seed"])
    assert all(it["cached_tokens"] for it in levels(again))
    assert any("was the seed used before" in warning for warning in again["warnings"])


def test_two_servers_get_text_if_one_refuses_ids_and_each_has_a_curve(url, tmp_path):
    chart, results = tmp_path / "chart.svg", tmp_path / "results.json"
    models = ("--model", "tiny", "--model", "few-ids")
    bench(
        f"A={url}", f"B={url}", *models, "--concurrency", "1,2", *SHORT, "--chart", chart, "--json", results
    )
    for server in json.loads(results.read_text())["servers"]:
        assert not server["token_ids"]
        assert [(it["requests"], it["failed"]) for it in server["levels"]] == [(16, 0), (16, 0)]
    # On a busy machine each short answer may be read in one piece, which gives no TPOT to draw.
    texts = {it.removesuffix(": no figures") for it in ElementTree.parse(chart).getroot().itertext()}
    assert {"A (tiny)", "B (few-ids)"} <= texts


def test_poisson_arrivals_take_their_time(url, tmp_path):
    arguments = ("--rate", 40, "--requests", 9, "--api", "chat", "--chart", tmp_path / "chart.PNG")
    (level,) = levels(bench_json(url, *arguments, *SHORT))
    assert (level["requests"], level["failed"]) == (9, 0) and level["seconds"] >= 8 / 40
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


def test_agents_find_their_history_cached(url):
    document = bench_json(url, "--agents", 2, "--turns", 3, "--pause", "20ms", "--tool-tokens", 8, *SHORT)
    (level,) = levels(document)
    assert document["servers"][0]["api"] == "chat"
    assert (level["requests"], level["failed"]) == (6, 0) and level["cached_tokens"] >= 4 * 64


def test_a_trace_is_fitted_to_the_context_and_keeps_its_prefixes(url, tmp_path):
    rows = [
        {"timestamp": 60_000 * i, "input_length": 2048, "output_length": 20, "hash_ids": [1, 2, 3, 10 + i]}
        for i in range(4)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    document = bench_json(url, "--trace", tmp_path / "trace", "--requests", 3, "--speed", 60)
    (level,) = levels(document)
    assert (level["requests"], level["failed"]) == (3, 0) and level["seconds"] >= 2
    assert level["prompt_tokens"] > 3 * 490 and 2 * 350 < level["cached_tokens"] < 2 * 380
    assert "milliseconds and blocks of 512 tokens" in document["notes"][0]
    assert "--time-unit ms or us" in document["warnings"][0]


def test_goodput_says_when_it_only_has_a_bound(url):
    arguments = (url, "--goodput", "--rate", 100, "--requests", 5, "--trials", 2, *SHORT)
    assert "Goodput: at least 200 requests/s" in bench(*arguments, "--ttft", "1m", "--tpot", "1m").stdout
    goodput = bench_json(*arguments, "--ttft", "0.001ms")["servers"][0]["goodput"]
    assert goodput == {"at_least": None, "below": 100}


def test_what_cannot_run_is_refused_with_the_cause(url):
    with pytest.raises(TercetError, match="this pool serves tiny, few-ids"):
        bench(url, "--model", "other")
    with pytest.raises(TercetError, match="needs 604 tokens, but the context has room for 512"):
        bench(url, "--prompt-tokens", 600)


def test_a_terminal_shows_progress_and_ctrl_c_keeps_what_was_measured(url, tmp_path):
    terminal, stderr = pty.openpty()
    arguments = [url, "--concurrency", "2", "--requests", "20000", "--json", tmp_path / "results.json"]
    command = [sys.executable, "-P", "-m", "tercet", "bench", *arguments]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=env, text=True) as process:
        os.close(stderr)
        try:
            shown = b""
            while not any(b"/20000" in it and b" 0/20000" not in it for it in shown.split(b"\r")[:-1]):
                shown += os.read(terminal, 4096)
            process.send_signal(signal.SIGINT)
            with suppress(OSError):
                while os.read(terminal, 4096):
                    pass
            assert "(tiny)" in process.stdout.read() and process.wait() == 130
        finally:
            process.kill()
            os.close(terminal)
    document = json.loads((tmp_path / "results.json").read_text())
    assert document["interrupted"] and levels(document)[0]["requests"] > 0 == levels(document)[0]["failed"]
