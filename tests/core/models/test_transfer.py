"""Downloads from a server on loopback that breaks its connections, stalls or sends the wrong bytes."""

import fcntl
import hashlib
import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from support.hub import REPOSITORY, TOKEN, Hub
from tercet_core.errors import ModelNotFoundError
from tercet_core.models.files import fetch_model
from tercet_core.models.stores import transfer
from tercet_core.models.stores.ranges import read_from
from tercet_core.models.stores.registry import Repository
from tercet_core.models.stores.transfer import RemoteFile, download_files
from tercet_core.settings.process import ModelSettings

CONTENT = random.Random(1).randbytes(200_000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(transfer, "RETRY_SECONDS", (0, 0, 0))


@pytest.fixture
def answering(serve):
    """Starts a server whose function takes a request, and gives a status, headers and a body."""

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = answer(self)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                with suppress(ConnectionError):
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        return f"127.0.0.1:{serve(ThreadingHTTPServer(('127.0.0.1', 0), Handler)).server_port}"

    return start


def offset_of(request):
    return int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))


def remote(folder, read):
    return RemoteFile("w", folder / "w", len(CONTENT), read, hashlib.sha256(CONTENT).hexdigest())


def download_from(host, folder):
    with httpx2.Client(trust_env=False) as client:
        read = partial(read_from, client, f"http://{host}/w", headers={}, explain=repr)
        download_files("source", [remote(folder, read)], folder)
    return (folder / "w").read_bytes()


@pytest.mark.parametrize("seed", range(5))
def test_any_number_of_breaks_is_survived_while_bytes_arrive(answering, tmp_path, seed):
    draws, offsets = random.Random(seed), []

    def answer(request):
        offsets.append(offset := offset_of(request))
        if offsets.count(offset) == 1 and draws.random() < 0.3:
            return draws.choice((429, 503)), {}, b""
        start = offset if draws.random() < 0.7 else 0  # Some servers have no ranges.
        body = CONTENT[start : offset + draws.randint(1, 30_000)]
        return 206 if start else 200, {"Content-Length": len(CONTENT) - start}, body

    assert download_from(answering(answer), tmp_path) == CONTENT
    assert len(offsets) > 6 and offsets == sorted(offsets)


def test_a_server_that_gives_nothing_is_given_up_and_its_bytes_are_kept(answering, tmp_path):
    whole = {"Content-Length": len(CONTENT)}
    host = answering(lambda it: (503, {}, b"") if offset_of(it) else (200, whole, CONTENT[:1000]))
    with pytest.raises(ModelNotFoundError, match="503"):
        download_from(host, tmp_path)
    assert (tmp_path / "w.partial").read_bytes() == CONTENT[:1000]


@pytest.mark.parametrize("held", [b"damaged", CONTENT + b"more"])
def test_damaged_bytes_never_get_the_files_name_and_are_fetched_again(answering, tmp_path, held):
    host = answering(lambda request: (206, {}, CONTENT[offset_of(request) :]))
    (tmp_path / "w.partial").write_bytes(held)
    with pytest.raises(ModelNotFoundError, match="size and checksum"):
        download_from(host, tmp_path)
    assert not (tmp_path / "w").exists() and download_from(host, tmp_path) == CONTENT


@pytest.mark.parametrize("locks", [True, False])
def test_downloads_into_one_folder_fetch_a_file_once_and_without_locks_still_agree(
    tmp_path, monkeypatch, locks
):
    offsets = []

    def read(offset):
        offsets.append(offset)
        for start in range(offset, len(CONTENT), 10_000):
            time.sleep(random.random() / 100)
            yield CONTENT[start : start + 10_000]

    if not locks:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with ThreadPoolExecutor(4) as pools:
        list(pools.map(lambda _: download_files("source", [remote(tmp_path, read)], tmp_path), range(4)))
    assert {it.name: it.read_bytes() for it in tmp_path.iterdir()} == {"w": CONTENT}
    assert offsets == [0] or not locks


@pytest.mark.parametrize("ends_first", ["right", "wrong"])
def test_without_locks_a_download_that_fails_its_check_damages_no_other(tmp_path, monkeypatch, ends_first):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    paused, go_on = ({name: threading.Event() for name in ("right", "wrong")} for _ in range(2))

    def read(name, end, offset):
        yield CONTENT[offset:100_000]
        paused[name].set()
        go_on[name].wait(60)
        yield end

    # The wrong one gets a byte too many, so it overwrites nothing with other bytes.
    ends, running = {"right": CONTENT[100_000:], "wrong": CONTENT[100_000:] + b"!"}, {}
    with ThreadPoolExecutor() as threads:
        for name, end in ends.items():
            file = remote(tmp_path, partial(read, name, end))
            running[name] = threads.submit(download_files, "source", [file], tmp_path)
            paused[name].wait(60)
        for name in sorted(ends, key=lambda it: it != ends_first):
            go_on[name].set()
            running[name].exception()
    download_files("source", [remote(tmp_path, lambda offset: [CONTENT[offset:]])], tmp_path)
    assert (tmp_path / "w").read_bytes() == CONTENT


def test_a_killed_fetch_from_the_hub_goes_on_within_its_file(serve, tmp_path):
    (repository := tmp_path / "repository").mkdir()
    for name, content in {
        "config.json": b"{}",
        "tokenizer.json": b"{}",
        "model.safetensors": CONTENT,
    }.items():
        (repository / name).write_bytes(content)
    hub = serve(Hub(repository))
    hub.pause_at = 50_000
    settings = {"models": [{"name": "m", "source": REPOSITORY}], "weights": True, "any_family": True}
    env = {
        "TERCET_SETTINGS": json.dumps(settings),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_CACHE": tmp_path / "cache",
        "HF_TOKEN": TOKEN,
    }
    with subprocess.Popen([sys.executable, "-m", "tercet", "fetch", "/dev/null"], env=env, umask=0o77) as job:
        while job.poll() is None and [it.stat().st_size for it in tmp_path.rglob("*.partial")] != [50_000]:
            time.sleep(0.02)
        job.kill()
    hub.go_on.set()
    # Root obeys file modes in a pod, so it and other users can share a claim only through their group.
    assert all(it.stat().st_mode & 0o060 == 0o060 for it in (tmp_path / "cache").glob("models*/**/*"))
    folder = fetch_model(ModelSettings(name="m", source=REPOSITORY), weights=True)
    assert (folder / "model.safetensors").read_bytes() == CONTENT and hub.resumed_at == [50_000]


def test_progress_is_known_only_while_a_download_advances(tmp_path):
    seen = threading.Event()

    def read(offset):
        yield CONTENT[:50_000]
        seen.wait(60)
        yield CONTENT[50_000:]

    with ThreadPoolExecutor() as threads:
        running = threads.submit(download_files, "source", [remote(tmp_path, read)], tmp_path)
        while not (progress := transfer.current_progress) and not running.done():
            time.sleep(0.02)
        seen.set()
    assert (progress.done_bytes, progress.total_bytes, transfer.current_progress) == (50_000, 200_000, None)


def test_a_registrys_token_is_renewed_and_never_reaches_its_blob_store(answering, monkeypatch):
    issued, at_store = [], []

    def issue(request):
        assert request.headers["Authorization"] == "Basic dTpw" and "scope=repository" in request.path
        issued.append(f"token-{len(issued)}")
        return 200, {}, json.dumps({"access_token": issued[-1]}).encode()

    def store(request):
        at_store.append(request.headers["Authorization"])
        return 206, {}, CONTENT[offset_of(request) :]

    def registry(request):
        if request.headers["Authorization"] != f"Bearer token-{len(at_store)}":  # Each serves once.
            return (
                401,
                {"WWW-Authenticate": f'Bearer realm="http://{realm}/t",scope="repository:m:pull"'},
                b"",
            )
        return 307, {"Location": f"http://{blobs}/w"}, b""

    realm, blobs, host = map(answering, (issue, store, registry))
    monkeypatch.setenv("TERCET_PLAIN_HTTP_REGISTRIES", f"other.example, {host}")
    monkeypatch.setenv(
        "DOCKER_AUTH_CONFIG", json.dumps({"auths": {host: {"username": "u", "password": "p"}}})
    )
    repository = Repository("source", host, "m")
    assert [b"".join(repository.read_blob("d", offset)) for offset in (0, 7)] == [CONTENT, CONTENT[7:]]
    repository.close()
    assert (len(issued), at_store) == (2, [None, None])


def test_a_manifest_past_the_limit_is_refused(answering, monkeypatch):
    host = answering(lambda _: (200, {}, b" " * (4 << 20) + b"{}"))
    monkeypatch.setenv("TERCET_PLAIN_HTTP_REGISTRIES", host)
    with (
        closing(Repository("source", host, "m")) as repository,
        pytest.raises(ModelNotFoundError, match="4 MiB"),
    ):
        repository.manifest("latest")
