"""`tercet up` with the real model: it serves, heals, and stops without leaving anything behind."""

import json
import os
import re
import shlex
import signal
import subprocess

import httpx
import openai
import pytest

from support.processes import wait_until
from support.up import Up

pytestmark = pytest.mark.usefixtures("smol_folder")


def client(up):
    return openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", http_client=httpx.Client(trust_env=False))


def stream(up, tokens):
    return client(up).chat.completions.create(
        model="smol",
        messages=[{"role": "user", "content": "Tell a story."}],
        max_tokens=tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    )


def send_printed_request(up):
    (line,) = (line for line in up.stdout.splitlines() if line.startswith("curl "))
    _, url, _, header, _, body = shlex.split(line)
    reply = httpx.post(url, headers=[header.split(": ")], content=body, trust_env=False, timeout=120)
    return reply.raise_for_status().json()


def paste_path_advice(up):
    script = f"{re.search('export PATH=.*', up.stdout)[0]}; tercet --version"
    return subprocess.check_output(["sh", "-c", script], env={"PATH": os.defpath}, text=True)


def test_the_demo_serves_heals_and_stops_on_ctrl_c(tmp_path):
    (tmp_path / "grpc.py").write_text("raise SystemExit('a file in the current folder was imported')")
    with Up("--state-dir", "state", cwd=tmp_path, env={"PATH": os.defpath}) as up:
        up.wait_ready()
        assert "Model smol: call format built-in, reasoning none, context 8,192.\n" in up.stdout
        assert paste_path_advice(up).startswith("tercet ")
        assert [len(up.children(role)) for role in ("gateway", "prefill", "decode")] == [1, 1, 1]
        sockets = [each for child in up.children() for each in child.net_connections()]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}

        reply = send_printed_request(up)
        assert reply["choices"][0]["message"]["content"]
        assert reply["timings"]["transferred_tokens"] >= 64
        targets = json.loads((tmp_path / "state/metrics-targets.json").read_text())
        assert len(targets) == 3
        for group in targets:
            assert "tercet_" in httpx.get(f"http://{group['targets'][0]}/metrics", trust_env=False).text

        for role in ("decode", "gateway"):
            up.children(role)[0].kill()
            up.wait_for(lambda: f"{role} was killed" in up.stderr, "the death to be noticed")  # noqa: B023
        up.wait_for(lambda: is_ready(up), "the pool to be ready again")
        assert len(up.children()) == 3

        running = stream(up, 20)
        next(chunk for chunk in running if chunk.choices[0].delta.content)
        assert up.stop(signal.SIGINT, group=True) == 0
        assert [chunk.choices[0].finish_reason for chunk in running][-1] == "length"
        assert not up.survivors()
        assert "Traceback" not in up.stderr
        assert not list((tmp_path / "state").iterdir())


def is_ready(up):
    try:
        return httpx.get(f"{up.url}/readyz", trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


def test_a_manifest_is_followed_and_a_frozen_worker_does_not_block_the_stop(manifest, smol_folder):
    file = manifest(smol_folder, prefill={"replicas": 0}, env=[{"name": "COLOUR", "value": "teal"}])
    with Up(file) as up:
        up.wait_ready()
        assert [child.environ()["COLOUR"] for child in up.children()] == ["teal", "teal"]
        assert len(list(stream(up, 4))) > 1
        up.children("decode")[0].suspend()
        assert up.stop() == 0
        assert not up.survivors()


def test_children_end_when_it_is_killed():
    with Up() as up:
        up.wait_ready()
        assert len(up.survivors()) == 3
        up.stop(signal.SIGKILL)
        wait_until(lambda: not up.survivors(), "the children to end", 20)


def test_a_gateway_that_has_no_settings_yet_ends_when_it_is_killed():
    with Up() as up:
        up.wait_for(up.children, "the gateway's process")
        up.stop(signal.SIGKILL)
        wait_until(lambda: not up.survivors(), "the gateway to end", 20)


@pytest.mark.parametrize(
    ("number", "group", "children"),
    [(signal.SIGINT, True, 1), (signal.SIGTERM, True, 3), (signal.SIGHUP, False, 3)],
)
def test_a_stop_during_start_up_is_clean(number, group, children):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    with Up() as up:
        signal.signal(signal.SIGHUP, previous)
        up.wait_for(lambda: len(up.children()) >= children, "processes to start")
        assert up.stop(number, group=group) == 0
        assert not up.survivors()
        assert not [
            line for line in up.stderr.splitlines() if re.search("Traceback|error|child process", line)
        ]
