"""What keeps `tercet up` from starting is said in one line, and leaves nothing behind."""

import hashlib
import json
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.processes import free_port
from support.tool_specs import WIKI, secret
from support.up import Up

COMMIT = "a" * 40


def refusal(*arguments, **options):
    with Up(*arguments, **options) as up:
        while up.popen.poll() is None:
            up.children()
            with suppress(subprocess.TimeoutExpired):
                up.popen.wait(0.1)
        assert (up.stdout, up.survivors()) == ("", [])
        return up.popen.returncode, up.stderr.splitlines()


@contextmanager
def hub(handle):
    handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": handle, "do_HEAD": handle})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def answer(request, status, body=b"", headers=None):
    request.send_response(status)
    for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
        request.send_header(name, value)
    request.end_headers()
    if request.command == "GET":
        request.wfile.write(body)


def hub_environment(url, tmp_path):
    return {"HF_ENDPOINT": url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 0}


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal(port=port) == (1, [f"error: port {port} is in use; choose another with --port"])


@pytest.mark.parametrize(
    ("status", "code", "words"), [(404, "RepoNotFound", "check the name"), (403, "GatedRepo", "is gated")]
)
def test_a_missing_or_gated_model(tmp_path, status, code, words):
    with hub(lambda request: answer(request, status, headers={"X-Error-Code": code})) as url:
        exit_code, (line,) = refusal(env=hub_environment(url, tmp_path))
    assert exit_code == 3
    assert words in line


def test_no_network_at_the_hub_that_the_manifest_names(tmp_path, manifest):
    url = f"http://127.0.0.1:{free_port()}"
    file = manifest(env=[{"name": "HF_ENDPOINT", "value": url}])
    exit_code, (line,) = refusal(file, env=hub_environment(f"http://127.0.0.1:{free_port()}", tmp_path))
    assert exit_code == 3
    assert url in line
    assert "check the network" in line


@pytest.mark.parametrize("decode", [{"kvCache": {"hot": {"size": "1Pi"}}}, {"replicas": 10_000}])
def test_too_little_memory(manifest, smol_folder, decode):
    exit_code, (line,) = refusal(manifest(smol_folder, decode=decode))
    assert exit_code == 5
    assert line.startswith("error: not enough memory")


def test_an_unusable_state_dir_before_the_hub_is_asked(tmp_path):
    (tmp_path / "state").touch()
    env = hub_environment(f"http://127.0.0.1:{free_port()}", tmp_path)
    line = f"error: cannot write to {tmp_path}/state: it is not a folder; choose another --state-dir"
    assert refusal("--state-dir", tmp_path / "state", env=env) == (1, [line])


def test_two_pools(manifest):
    file = manifest()
    file.write_text(file.read_text() + "---\n" + file.read_text().replace("name: test", "name: other"))
    exit_code, (line,) = refusal(file)
    assert exit_code == 2
    assert "several pools (test, other)" in line


def test_a_fault_that_only_workers_find_is_said_once(tmp_path, manifest, smol_folder):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in smol_folder.glob("*.json"):
        (folder / path.name).symlink_to(path)
    (folder / "model.safetensors").write_bytes(b"cut short")
    exit_code, lines = refusal(manifest(folder), env={"TERCET_LOG_LEVEL": "error"})
    assert (exit_code, len(lines)) == (4, 1)
    assert "model.safetensors" in lines[0]


def test_ctrl_c_during_a_download_keeps_only_what_can_be_resumed(tmp_path, smol_folder):
    files = {name: (smol_folder / name).read_bytes() for name in ("config.json", "tokenizer.json")}
    files["model.safetensors"] = bytes(1000)
    weights_blob = hashlib.sha256(bytes(1000)).hexdigest()
    done = threading.Event()

    def serve(request):
        name = request.path.partition("?")[0].rpartition("/")[2]
        if "/tree/" in request.path:
            tree = [{"type": "file", "path": n, "size": len(body), "oid": n} for n, body in files.items()]
            answer(request, 200, json.dumps(tree).encode())
        elif request.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            answer(request, 200, json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode())
        else:
            etag = hashlib.sha256(files[name]).hexdigest()
            headers = {"X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": len(files[name])}
            stalls = name == "model.safetensors" and request.command == "GET"
            answer(request, 200, b"" if stalls else files[name], headers)
            if stalls:
                done.wait(120)

    with hub(serve) as url, Up(env=hub_environment(url, tmp_path)) as up:
        try:
            up.wait_for(lambda: any(tmp_path.rglob(f"{weights_blob}.partial")), "the download to start")
            assert up.stop(signal.SIGINT, group=True) == 0
        finally:
            done.set()
        assert up.stderr == f"Downloading HuggingFaceTB/SmolLM2-135M-Instruct (0 MB) into {tmp_path}/hub\n"
        assert list(tmp_path.rglob("*.partial")) and not list(tmp_path.rglob("*.incomplete"))


def test_a_secret_of_the_tools_is_asked_for_as_a_variable_before_any_download(manifest):
    tools = {"mcpServers": [WIKI | {"headers": [{"name": "Authorization"} | secret("team-wiki", "token")]}]}
    code, (line,) = refusal(manifest("/absent", tools=tools))
    assert code == 1
    assert "entry token of the Secret team-wiki" in line
    assert line.endswith("TERCET_SECRET_TEAM_WIKI_TOKEN")
